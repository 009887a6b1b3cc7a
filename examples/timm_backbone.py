"""A named variant of the built-in `model=timm`.

SARMTL_PLUGINS=examples/timm_backbone.py python -m sarmtl.train model.name=wide_input_resnet
"""

from functools import partial

from sarmtl.models import BACKBONES, Timm

BACKBONES["wide_input_resnet"] = partial(Timm, "resnet18", input_size=128)
