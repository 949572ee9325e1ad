from sharding_rules.shim.hooks import enable, disable
from sharding_rules.settings import mode
