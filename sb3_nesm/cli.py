"""The ``sb3-nesm`` command."""

import argparse
import importlib.util
import os
import sys

_COMMANDS = {
    "train": "train an agent, or tune its hyperparameters with --optimize",
    "enjoy": "play a trained agent",
    "benchmark": "score every trained agent in a folder",
    "record_video": "record a trained agent",
    "plot_train": "plot the training episodes of an algorithm",
    "all_plots": "plot and tabulate the evaluations of several algorithms",
    "plot_from_file": "plot what all_plots saved",
    "compare": "train several algorithms on several tasks and seeds, and report on them",
}


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status.

    :param argv: the command and its flags; by default the process's
    """
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="sb3-nesm",
        usage="sb3-nesm COMMAND [flags]",
        description="rl_zoo3's commands, with the algorithms eval, eval_ppi and eval_paper added.\n\n"
        + "\n".join(f"  {name:16}{text}" for name, text in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="COMMAND --help lists its flags")
    command = parser.parse_args(argv[:1]).command
    if importlib.util.find_spec("rl_zoo3") is None:
        parser.exit(2, 'sb3-nesm needs the zoo extra. In the checkout, run: pip install ".[zoo]"\n')
    # As under `python -m`, --gym-packages and YAML files may name modules in the current folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())

    from sb3_nesm import zoo
    from sb3_nesm.zoo import commands
    from sb3_nesm.zoo.errors import InputError

    zoo.register()
    try:
        if command == "compare":
            from sb3_nesm.compare.command import compare

            return compare(argv[1:])
        commands.run(command, argv[1:])
    except InputError as error:
        print(f"sb3-nesm {command}: error: {error}", file=sys.stderr)
        return 2
    return 0
