"""Evolve a method's settings for resilience: the outer loop that Schuman et al. propose.

Optuna's genetic algorithm searches, and Equation 2 on validation rows is the fitness. The test rows are
used once, at the end.
"""

import argparse
from typing import Any

import optuna
from sklearn.model_selection import StratifiedKFold, cross_val_score

import unscathed as us


def reservoir(trial: Any) -> us.Reservoir:
    return us.Reservoir(
        hidden=trial.suggest_int("hidden", 20, 150),
        outputs=trial.suggest_int("outputs", 10, 60),
        steps=trial.suggest_int("steps", 60, 1000, log=True),
        penalty=trial.suggest_float("penalty", 1e-3, 10, log=True),
        complement=trial.suggest_categorical("complement", [False, True]),
        random_state=0,
    )


def whetstone(trial: Any) -> us.Whetstone:
    return us.Whetstone(
        hidden=trial.suggest_int("hidden", 10, 60),
        outputs_per_class=trial.suggest_int("outputs_per_class", 2, 20),
        learning_rate=trial.suggest_float("learning_rate", 3e-3, 5e-2, log=True),
        random_state=0,
    )


def evolve(make: Any, X: Any, y: Any, candidates: int, folds: int) -> Any:
    fitness, rows = (
        us.resilience_scorer("synapse-dead", 0.3),
        StratifiedKFold(folds, shuffle=True, random_state=0),
    )
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.NSGAIISampler(population_size=8, seed=0))
    study.optimize(lambda trial: cross_val_score(make(trial), X, y, cv=rows, scoring=fitness).mean(), candidates)
    print(f"{make.__name__}: {study.best_params}")
    return make(study.best_trial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="wine")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    data = us.load_data(arguments.data)
    training, test = (data.take(rows) for rows in data.split())
    for make in (reservoir, whetstone):
        evolved = evolve(make, training.X, training.y, *((2, 2) if arguments.quick else (32, 3)))
        for name, trainer in (("default", type(evolved)(random_state=0)), ("evolved", evolved)):
            model = trainer.fit(training.X, training.y).model_
            area = us.sweep(model, test, rates=[0, 0.1, 0.2, 0.3]).area(0.3)
            print(f"  {name}: g_0.3 = {area!r} with {model.network.size().synapses} synapses")


if __name__ == "__main__":
    main()
