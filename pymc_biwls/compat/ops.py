"""The operations that the package tells apart, as classes, so that a rename fails on import."""

# ruff: noqa: F401, I001
# fmt: off
from pytensor.sparse.math import Dot as SparseDot
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.dist_math import SplineWrapper
from pymc.distributions.distribution import DiracDeltaRV
from pymc.distributions.mixture import MixtureRV
from pymc.distributions.mixture import _HurdleRV as HurdleRV
from pymc.distributions.multivariate import ZeroSumNormalRV
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.assumptions.specify import SpecifyAssumptions
from pytensor.compile.ops import DeepCopyOp, FromFunctionOp, ViewOp
from pytensor.gradient import DisconnectedGrad
from pytensor.conditional.op import IfElse
from pytensor.scalar.basic import Composite
from pytensor.scalar.basic import (
    AND, EQ, GE, GT, LE, LT, NEQ, OR, Abs, Add, Cast, Ceil, Clip, Cos, Cosh, Exp, Exp2, Expm1,
    Floor, Identity, IntDiv, IsInf, IsNan, Log, Log1p, Log2, Log10, Maximum, Minimum, Mod, Mul, Neg,
    Pow, Reciprocal, RoundHalfAwayFromZero, RoundHalfToEven, Second, Sign, Sin, Sqr, Sqrt, Sub,
    Switch, Tan, Tanh, TrueDiv, Trunc,
)
from pytensor.scalar.loop import ScalarLoop
from pytensor.scalar.math import (
    BetaInc, Erf, Erfc, Erfcinv, Erfcx, Erfinv, GammaInc, GammaIncC, GammaLn, Hyp2F1, Ive, Jv, Kve,
    Log1mexp, Owens_t, Psi, Sigmoid, Softplus,
)
from pytensor.scan.op import Scan
from pytensor.sparse.math import StructuredDot, TrueDot
from pytensor.tensor.basic import (
    Alloc, AllocDiag, ARange, ExtractDiag, Join, MakeVector, Nonzero, ScalarFromTensor, Split,
    TensorFromScalar,
)
from pytensor.tensor.einsum import Einsum
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import CumOp, Repeat, SearchsortedOp, Unique
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.decomposition.eigen import Eigvalsh
from pytensor.tensor.linalg.inverse import MatrixInverse
from pytensor.tensor.linalg.products import KroneckerProduct
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import All, Argmax, Dot, Sum
from pytensor.tensor.pad import Pad
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import ArgSortOp
from pytensor.tensor.special import Softmax
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor,
)
from pytensor.xtensor.basic import XTensorFromTensor
from pytensor.xtensor.vectorization import XRV
CUSTOM = CustomDistRV, CustomSymbolicDistRV
NO_OPS = {ViewOp, DisconnectedGrad, Identity, DeepCopyOp, SpecifyShape, SpecifyAssumptions}
COMPOUNDS = {Einsum, Pad, AllocDiag, KroneckerProduct, JoinDims, SplitDims}
GATHERS = {
    DimShuffle, Subtensor, AdvancedSubtensor, Reshape, Alloc, ExtractDiag, Repeat, JoinDims,
    SplitDims, SpecifyShape,
}
UPDATES = {IncSubtensor, AdvancedIncSubtensor}
DOTS = {Dot, SparseDot, StructuredDot, TrueDot}
COMPARISONS = {LT, LE, GT, GE}
JUMPS = {
    Floor, Ceil, Trunc, RoundHalfToEven, RoundHalfAwayFromZero, IntDiv, Mod, Argmax, ArgSortOp,
    SearchsortedOp,
}
WAVES = {Sin, Cos, Tan}
FOLDS = {Sqr, Pow, Cosh}
SLOW = {GammaInc, GammaIncC, BetaInc, Hyp2F1, Ive, Kve, Jv, Owens_t}
