"""Default settings on the gallery's regressions, against nutpie with each adaptation."""

import argparse
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

import nutpie
import pandas as pd

from pymc_biwls import explain
from pymc_biwls.bambi_models import pymc_model
from pymc_biwls.benchmark import compare
from tests.validation.gallery import GALLERY
from tests.validation.sweep import DISAGREES_FROM


def race(name):
    model = pymc_model(GALLERY[name]())
    model.named_vars_to_dims.clear()
    for k, x in enumerate(model.unobserved_RVs):
        if "," in x.name:  # at which nutpie would split the names of its axes
            model.add_coords(axes := {f"{k}_{j}": range(n) for j, n in enumerate(x.shape.eval())})
            model.named_vars_to_dims[x.name] = tuple(axes)
    taken = explain(model).variables["taken"]
    with patch("nutpie.compile_pymc_model", cache(nutpie.compile_pymc_model)):  # it is not timed
        runs = compare(model, ["sample", "nutpie", "nutpie-low-rank"], cap=10, repeat_under=2)
    ours = runs.query("sampler == 'sample'")
    speeds = runs.query("status != 'capped'").groupby("sampler")["sampling_ess_per_s"].median()
    return {
        "model": name,
        "is_whole": bool(taken.all()),
        "ess_per_draw": ours["ess_per_draw"].median(),
        "seconds": ours["sampling_seconds"].median(),
        "r_hat": ours["r_hat"].max(),
        "disagreement": ours["disagreement"].max(),
        "ratio": speeds["sample"] / speeds.drop("sample").max(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=GALLERY, choices=GALLERY, metavar="NAME")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in options.models:
        rows.append(race(name))
        print(len(rows), name, flush=True)
        table = pd.DataFrame(rows)
        table.to_csv(options.output / "gallery.csv", index=False, float_format="%.4g")
    print(table.sort_values("ratio").to_string(index=False, float_format="{:.3g}".format))
    if len(failed := table.query(f"r_hat > 1.05 or disagreement > {DISAGREES_FROM}")):
        sys.exit(f"Failures:\n{failed.to_string(index=False)}")


if __name__ == "__main__":
    main()
