"""Time the whole `soc_mtl` command and a sweep of eight loss weights, with a warm cache.

It is meant for a GPU, and uses MSTAR_ROOT and MSTAR_MASKS if they are set.
"""

import argparse
import tempfile

from harness import create_builder, describe_setup, print_table, time_training_command

LOSS_WEIGHTS = "0.1,0.3,1,2,3,5,10,30"


def main() -> None:
    """Print the wall time of each command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="additional Hydra overrides")
    overrides = parser.parse_args().overrides
    source = create_builder("soc_mtl", *overrides).split.source  # This fills the cache.
    with tempfile.TemporaryDirectory() as directory:
        arguments_by_name = {
            "One run": [f"hydra.run.dir={directory}/run"],
            "Eight loss weights": [
                f"loss.segmentation={LOSS_WEIGHTS}",
                f"hydra.sweep.dir={directory}/sweep",
                "--multirun",
            ],
        }
        rows = []
        for name, arguments in arguments_by_name.items():
            seconds = time_training_command("experiment=soc_mtl", *overrides, *arguments)
            rows.append({"Command": name, "Seconds": f"{seconds:.1f}"})
    print(describe_setup(source))
    print_table(rows)


if __name__ == "__main__":
    main()
