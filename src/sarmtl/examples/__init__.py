"""The files of the `examples` directory as importable modules, such as `sarmtl.examples.coral`."""

from sarmtl.settings import CONFIG_DIRECTORY

# Like the config files, they are inside the package in a wheel, and at the root of a checkout.
__path__ = [str(CONFIG_DIRECTORY.with_name("examples"))]
