"""Importing this module turns the plugin on."""

from sharding_rules import enable

enable()
