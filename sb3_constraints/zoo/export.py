"""Exporting a run's model, if its verdict allows."""

from pathlib import Path

from sb3_constraints.core.errors import InputError, UserError
from sb3_constraints.deployment.controller import Controller
from sb3_constraints.zoo.checkpoint import Checkpoint
from sb3_constraints.zoo.verdicts import broken_limits, notes_of, standing_verdict


class InfeasibleError(UserError):
    """The model was judged, and broke a limit."""


def export(path: str | Path, output: str | Path | None = None, force: bool = False) -> Path:
    """Write a bundle for ``Controller.load``, and return its folder.

    :param path: the model's zip, or its run's folder
    :param output: ``bundle`` in the run's folder if omitted
    :param force: export a model that is infeasible or has no verdict. The bundle records that
    """
    checkpoint = Checkpoint(path)
    model, evaluation = checkpoint.path, standing_verdict(checkpoint.path, checkpoint.run)
    controller = Controller.from_model(checkpoint.model)
    verdict, is_feasible = evaluation["verdict"] if evaluation else "none", bool(evaluation and evaluation["feasible"])
    notes = notes_of(evaluation) if evaluation else []
    if not (is_feasible or force):
        if evaluation and verdict == "infeasible":
            altered = " on an altered env" if evaluation["env_changes"] else ""
            raise InfeasibleError(
                f"{model} was judged infeasible{altered}: {'; '.join(broken_limits(evaluation))}. Train on, or choose "
                "another model. To export it all the same, pass --force."
            )
        raise InputError(
            f"{model} has {'an outdated' if evaluation else 'no'} verdict. Run `sb3-constraints evaluate {model}` "
            "first. To export it unjudged, pass --force."
        )
    output = Path(output or checkpoint.folder / "bundle")
    about = {"algo": checkpoint.run["algo"], "env": checkpoint.run["env"], "model": model.name}
    controller.save(output, about | {"evaluation": evaluation, "notes": notes, "forced": not is_feasible})
    print(f"Wrote {output} from {model}, {'with its' if controller.shield else 'which has no'} shield.")
    print(f"Its verdict: {verdict}.", *notes, sep="\n")
    return output
