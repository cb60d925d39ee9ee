"""A fault of your own is one class. This one lets weights fade, as a memristor's conductance drifts."""

from dataclasses import dataclass

import numpy as np

import unscathed as us


@dataclass(frozen=True, kw_only=True)
class WeightDrift(us.Fault):
    name = "weight-drift"
    keeps: float = 0.5

    def edit(self, group: us.Group, index: np.ndarray, rate: float, key: int) -> us.Edit:
        return us.Edit(group.name, index, "scale", self.keeps)


def main() -> None:
    data = us.load_data("wine")
    training, test = (data.take(rows) for rows in data.split())
    for trainer in (us.Reservoir(random_state=0), us.Whetstone(random_state=0)):
        model = trainer.fit(training.X, training.y).model_
        area = us.sweep(model, test, fault="weight-drift,keeps=0.25", rates=[0, 0.1, 0.2, 0.3]).area(0.3)
        worst = us.scan(model, test, fault=WeightDrift()).table()["most_lost"].max()
        print(f"{model.method}: g_0.3 = {area!r}; one weight at half strength loses at most {worst:.1%}")


if __name__ == "__main__":
    main()
