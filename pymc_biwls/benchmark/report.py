"""Tables and a figure from the runs of several cases."""

from pathlib import Path

import pandas as pd

from pymc_biwls.benchmark.samplers import OURS

_MARKS = {"ok": "", "not converged": "~", "capped": "≥"}
_RANDOM_WALKS = ("metropolis", "metropolis-block")


def summary(runs: pd.DataFrame) -> pd.DataFrame:
    """Medians over the seeds, with the range of the sampling ESS per second."""
    runs = runs.reindex(
        columns=runs.columns.union(["bulk_ess", "tail_ess", "ess_per_draw", "r_hat"])
    )
    return runs.groupby(["case", "sampler"], sort=False).agg(
        seeds=("seed", "size"),
        status=("status", lambda status: min(status)),  # "ok" sorts after the others
        bulk_ess=("bulk_ess", "median"),
        tail_ess=("tail_ess", "median"),
        ess_per_draw=("ess_per_draw", "median"),
        sampling_ess_per_s=("sampling_ess_per_s", "median"),
        lowest=("sampling_ess_per_s", "min"),
        highest=("sampling_ess_per_s", "max"),
        whole_ess_per_s=("whole_ess_per_s", "median"),
        accept=("accept", "median"),
        r_hat=("r_hat", "max"),
        disagreement=("disagreement", "max"),
    )


def ratios(runs: pd.DataFrame) -> pd.DataFrame:
    """Both interfaces against the best peer, and the step against PyMC's Metropolis.

    A ratio against a capped run is a lower bound, marked ≥. One against a run that did not
    converge is marked ~: it rests on an ESS that is itself unreliable.
    """
    rows = {}
    for case, table in summary(runs).groupby("case", sort=False):
        table = table.droplevel("case")
        peers = table.drop([*OURS, *_RANDOM_WALKS], errors="ignore")
        row = rows[case] = {"best peer": peers["sampling_ess_per_s"].idxmax() if len(peers) else ""}
        for title, ours, rivals, measure in [
            ("sample: sampling", "sample", peers, "sampling_ess_per_s"),
            ("sample: whole", "sample", peers, "whole_ess_per_s"),
            ("step: sampling", "biwls", peers, "sampling_ess_per_s"),
            ("step: whole", "biwls", peers, "whole_ess_per_s"),
            (
                "step / Metropolis",
                "biwls",
                table[table.index == "metropolis"],
                "sampling_ess_per_s",
            ),
        ]:
            if ours in table.index and len(rivals):
                best = rivals.loc[rivals[measure].idxmax()]
                ratio = table.loc[ours, measure] / best[measure]
                row[title] = f"{_MARKS[best['status']]}{ratio:,.{1 if ratio < 10 else 0}f}"
    return pd.DataFrame.from_dict(rows, orient="index").fillna("")


def as_text(table: pd.DataFrame) -> str:
    return table.to_string(
        float_format=lambda x: f"{x:,.0f}" if x >= 100 else f"{x:.3g}", na_rep=""
    )


def draw_figure(runs: pd.DataFrame, path: Path) -> None:
    """Sampling ESS per second, with a row for each case."""
    from matplotlib.figure import Figure

    table = summary(runs).reset_index()
    table = table[table["sampling_ess_per_s"] > 0]
    cases = list(table["case"].unique())
    figure = Figure(figsize=(9, 1.8 + 0.3 * len(cases)), layout="constrained")
    axes = figure.subplots()
    samplers = table["sampler"].str.removesuffix(" (centred)")
    for number, (sampler, part) in enumerate(table.groupby(samplers, sort=False)):
        colour, y = f"C{number}", part["case"].map(cases.index)
        style = {"marker": "o" if sampler in OURS else "D", "s": 45 if sampler in OURS else 22}
        faces = [colour if status == "ok" else "none" for status in part["status"]]
        axes.hlines(y, part["lowest"], part["highest"], colour, linewidth=1)
        axes.scatter(part["sampling_ess_per_s"], y, facecolors=faces, edgecolors=colour, **style)  # type: ignore[arg-type]
        axes.scatter([], [], color=colour, label=sampler, **style)  # type: ignore[arg-type]
    axes.set(
        xscale="log", yticks=range(len(cases)), yticklabels=cases, ylim=(len(cases) - 0.5, -0.5)
    )
    axes.set_xlabel("worst ESS per second of sampling (hollow: not converged, or an upper bound)")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
