"""Each kind of field, as a term of 24 rows. No variable has a transform."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import scipy.linalg

ROWS = 24
CELLS = np.indices((3, 4)).reshape(2, -1).T
LATTICE = (abs(CELLS[:, None] - CELLS).sum(-1) == 1).astype(int)
LAPLACIAN = np.diag(LATTICE.sum(1)) - LATTICE
ISLANDS = scipy.linalg.block_diag(*[np.eye(40, k=1) + np.eye(40, k=-1)] * 2)
TWICE, TIMES = np.arange(ROWS) % 12, np.linspace(0, 3, ROWS)
GENOTYPES = np.random.default_rng(0).standard_normal((70, 200))
GENOMIC = GENOTYPES @ GENOTYPES.T / 200
LINEAGE = 0.7 ** abs(np.subtract.outer(np.arange(70), np.arange(70)))
START = pm.Normal.dist(0, 0.5)


def scale(name="scale"):
    return pt.exp(pm.Normal(f"log_{name}", -1, 0.6))


def share(name="share"):
    return pt.sigmoid(pm.Normal(f"logit_{name}", 0.5, 1))


def scanned(step, noise, start, *others):
    options = {"non_sequences": list(others), "return_updates": False}
    return pytensor.scan(step, sequences=[noise], outputs_info=[start], **options)


def differenced(order):
    x = pm.Normal("x", 0, 1, shape=ROWS)
    pm.Potential("smooth", pm.logp(pm.Normal.dist(0, scale()), pt.diff(x, order)).sum())
    return x


def seasonal():
    x, sigma = pm.Normal("x", 0, 1, shape=ROWS), scale()
    pm.Potential("season", -0.5 * pt.sum((x[:-2] + x[1:-1] + x[2:]) ** 2) / sigma**2)
    return x


def local_linear_trend():
    slope = pt.cumsum(0.2 * scale("bend") * pm.Normal("z_slope", shape=ROWS))
    return pt.cumsum(0.2 * slope + scale() * pm.Normal("z_level", shape=ROWS))


def level_and_slope():
    level, _ = pytensor.scan(
        lambda a, b, level, slope, s, t: (level + slope + s * a, slope + 0.05 * t * b),
        sequences=[pm.Normal("z_level", shape=ROWS), pm.Normal("z_slope", shape=ROWS)],
        outputs_info=[pm.Normal("level"), pm.Normal("slope", 0, 0.1)],
        non_sequences=[scale(), scale("bend")],
        return_updates=False,
    )
    return level


def triangle():
    return pt.stack([pt.stack([scale("a"), 0]), pt.stack([pm.Normal("c", 0, 0.3), scale("b")])])


def vector_walk():
    start = pm.MvNormal.dist(np.zeros(2), np.eye(2))
    return pm.MvGaussianRandomWalk(
        "x", np.zeros(2), chol=triangle(), init_dist=start, shape=(12, 2)
    ).ravel()


def on_a_grid(rows=5, columns=5):
    kernels = [pm.gp.cov.Matern32(1, 2 * scale(name)) for name in ("down", "across")]
    axes = [np.linspace(0, 3, count)[:, None] for count in (rows, columns)]
    return pm.gp.LatentKron(cov_funcs=kernels).prior("f", axes)[:ROWS]


def second_order_scan():
    start = {"initial": pm.Normal("first", 0, 0.5, shape=2), "taps": [-2, -1]}
    noise = scale() * pm.Normal("z", shape=ROWS)
    return scanned(lambda e, older, last, rho: rho * last - 0.3 * older + e, noise, start, share())


def bym2(neighbours=LATTICE):
    rho, size = share(), len(neighbours)
    smooth, rough = pm.ICAR("x", W=neighbours), pm.Normal("z", shape=size)
    return scale() * (pt.sqrt(rho / 0.5) * smooth + pt.sqrt(1 - rho) * rough)


def islands():
    x, (left, right) = pm.Flat("x", shape=80), np.nonzero(np.triu(ISLANDS))
    pm.Potential("edges", -0.5 * pt.dot(x[left] - x[right], x[left] - x[right]))
    pm.Normal("zero sums", x.reshape((2, 40)).sum(1), 0.04, observed=np.zeros(2))
    return scale() * x[3 * np.arange(ROWS)]


def leroux():
    rho = share()
    return pm.MvNormal("x", 0, tau=(rho * LAPLACIAN + (1 - rho) * np.eye(12)) / scale() ** 2)[TWICE]


def simultaneous():
    step = np.eye(12) - share() * LATTICE / 4
    return scale() * pm.MvNormal("x", 0, tau=step.T @ step)[TWICE]


def process(times=TIMES, **options):
    kernel = scale("amplitude") ** 2 * pm.gp.cov.Matern32(1, 2 * scale("length"))
    return pm.gp.Latent(cov_func=kernel).prior("f", pm.Data("times", times[:, None]), **options)


def beside_slopes():
    factor = pt.stack(
        [
            pt.stack([scale("a"), 0]),
            pt.stack([pt.tanh(pm.Normal("c", 0, 0.3)), scale("b")]),
        ]
    )
    effects = (pm.Normal("z", shape=(6, 2)) @ factor.T)[np.arange(ROWS) % 6]
    return FIELDS["random walk"]() + effects[:, 0] + effects[:, 1] * TIMES / 3


FIELDS = {
    "AR(1)": lambda: pm.AR("x", share("rho"), scale(), init_dist=START, shape=ROWS),
    "AR(2) with a constant": lambda: pm.AR(
        "x", pm.Normal("rho", 0, 0.25, shape=3), scale(), constant=True, init_dist=START, shape=ROWS
    ),
    "batched AR": lambda: pm.AR(
        "x", pm.Normal("rho", 0, 0.3, shape=(2, 1)), scale(), init_dist=START, shape=(2, 12)
    ).ravel(),
    "random walk": lambda: pm.GaussianRandomWalk(
        "x", pm.Normal("drift", 0, 0.05), scale(), init_dist=START, shape=ROWS
    ),
    "batched walk": lambda: pm.GaussianRandomWalk(
        "x", 0, scale(), init_dist=START, shape=(2, 12)
    ).ravel(),
    "cumsum": lambda: scale() * pm.Normal("z", shape=ROWS).cumsum(),
    "cumsum by rows": lambda: pm.Normal("z", 0, scale(), shape=(2, 12)).cumsum(axis=1).ravel(),
    "double cumsum": lambda: 0.1 * scale() * pm.Normal("z", shape=ROWS).cumsum().cumsum(),
    "local linear trend": local_linear_trend,
    "scan": lambda: scanned(
        lambda e, last, rho, s: rho * last + s * e,
        pm.Normal("z", shape=ROWS),
        pm.Normal("first"),
        share(),
        scale(),
    ),
    "scan with two outputs": level_and_slope,
    "vector walk": vector_walk,
    "correlated steps": lambda: (pm.Normal("z", shape=(12, 2)) @ triangle().T).cumsum(0).ravel(),
    "correlated steps by rows": lambda: (
        (triangle() @ pm.Normal("z", shape=(12, 2)).T).cumsum(1).ravel()
    ),
    "second-order scan": second_order_scan,
    "second differences": lambda: differenced(2),
    "seasonal sums": seasonal,
    "BYM2": lambda: bym2()[TWICE],
    "islands": islands,
    "CAR": lambda: pm.CAR("x", pm.Normal("b") * CELLS[:, 0] / 3, LATTICE, share(), 1 / scale())[
        TWICE
    ],
    "Leroux": leroux,
    "SAR": simultaneous,
    "space and time": lambda: (1 - share()) * pm.ICAR("phi", W=LATTICE)[TWICE] + FIELDS["AR(1)"](),
    "pedigree": lambda: pm.MvNormal("x", 0, scale() ** 2 * LINEAGE)[:ROWS],
    "pedigree's factor": lambda: (
        scale() * pt.dot(np.linalg.cholesky(LINEAGE), pm.Normal("z", shape=70))[:ROWS]
    ),
    "genomic": lambda: pm.MvNormal("x", 0, chol=scale() * np.linalg.cholesky(GENOMIC))[:ROWS],
    "two covariances": lambda: pm.MvNormal("x", 0, scale() * GENOMIC + scale("own") * np.eye(70))[
        :ROWS
    ],
    "process": process,
    "process with gaps": lambda: process()[np.arange(ROWS) // 3 * 3 + 2],
    "long process": lambda: process(np.linspace(0, 15, 5 * ROWS)).reshape((ROWS, 5)).mean(1),
    "process on a grid": on_a_grid,
    "centred process": lambda: process(reparameterize=False),
    "process and walk": lambda: process() + FIELDS["random walk"](),
    "beside correlated slopes": beside_slopes,
}


def field_model(name, outcomes=None):
    outcomes = (
        np.random.default_rng(1).binomial(3, 0.3 + TIMES / 6) if outcomes is None else outcomes
    )
    with pm.Model() as model:
        eta = pm.Normal("a") + FIELDS[name]()
        pm.Binomial("y", 3, logit_p=eta, observed=pm.Data("observed", outcomes))
    return model
