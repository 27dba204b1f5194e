"""What the package relies on in rl_zoo3 beyond its public names."""

import argparse
import inspect
from dataclasses import fields
from importlib import import_module

import pytest
from rl_zoo3.exp_manager import ExperimentManager

from sb3_constraints.cli.arguments import make_parser
from sb3_constraints.zoo.options import EnjoyOptions, TrainOptions


def test_the_private_names_that_the_manager_uses_are_still_there():
    assert {"_create_sampler", "_create_pruner"} <= vars(ExperimentManager).keys()
    assert "self._hyperparams =" in inspect.getsource(ExperimentManager.setup_experiment)


@pytest.mark.parametrize(("script", "options"), [("train", TrainOptions), ("enjoy", EnjoyOptions)])
def test_every_flag_of_the_zoos_script_is_taken(script, options, monkeypatch):
    def give_up(parser):
        raise LookupError(parser)

    with monkeypatch.context() as patch, pytest.raises(LookupError) as stopped:
        patch.setattr(argparse.ArgumentParser, "parse_args", give_up)
        getattr(import_module(f"rl_zoo3.{script}"), script)()
    for action in stopped.value.args[0]._actions[1:]:
        assert action.dest in {option.name for option in fields(options)}
        value = [] if action.nargs == 0 else [next(iter(action.choices or ["a:1" if action.nargs else "1"]))]
        for flag in action.option_strings:
            assert action.dest in make_parser().parse_args([script, flag, *value])
