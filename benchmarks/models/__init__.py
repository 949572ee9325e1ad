"""Small models, each written for one device."""

from benchmarks.models.convnets import audio, convnext, resnet, unet
from benchmarks.models.dynamics import lstm, pde, ssm
from benchmarks.models.sparse import decoder, gnn, moe
from benchmarks.models.transformers import gpt, vit

MODELS = {
    build.__name__: build
    for build in (vit, resnet, unet, convnext, gpt, audio, lstm, pde, ssm, moe, gnn, decoder)
}
