"""Prove that a graph is linear in the coefficients, by walking it over known linear operations.

A small part that is not linear becomes a leaf. One that is as long as the data is `NotLinear`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np
import pytensor.tensor as pt
import scipy.sparse as sp
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.elemwise import Elemwise

from pymc_biwls.compat import ops, unflatten_index_variables
from pymc_biwls.evaluation import constant, operation, pending_nodes, perform
from pymc_biwls.recognize.coordinates import Coordinates
from pymc_biwls.recognize.forms import ONE, Form, Term, atoms_of, concatenated, split, total
from pymc_biwls.recognize.inspection import Inspector, data_in
from pymc_biwls.recognize.quantities import Quantities
from pymc_biwls.regression import FEW_LINKS


class NotLinear(Exception):
    """A part of the graph is neither linear nor small. The message names the operation."""

    def __init__(self, cause: type | str) -> None:
        super().__init__(cause if isinstance(cause, str) else cause.__name__)


class _Bilinear(Exception):
    """Two signed coefficients are multiplied, in a part that is small enough for a leaf."""


def is_gather(node: Apply, inspector: Inspector) -> bool:
    """Whether `node` only rearranges its first input, and always in the same way."""
    is_fixed = not any(map(inspector.roots, node.inputs[1:]))
    return (
        operation(node.outputs[0]) in ops.GATHERS and is_fixed and not hasattr(node.op, "core_op")
    )


def rearranged(node: Apply, array: np.ndarray) -> np.ndarray:
    """A gathering node's output when its first input is `array`, whatever the dtype."""
    arguments = [array, *map(constant, node.inputs[1:])]
    if operation(node.outputs[0]) is ops.Alloc:
        return np.broadcast_to(array, tuple(map(int, arguments[1:])))
    return np.asarray(perform(node, arguments)).astype(array.dtype, copy=False)


def updated_positions(node: Apply, positions: np.ndarray) -> np.ndarray:
    """Those of its first input's `positions` that a node sets or adds to."""
    indices = unflatten_index_variables(list(map(constant, node.inputs[2:])), node.op.idx_list)
    return np.asarray(positions[tuple(indices)])


def _is_lower_factor(node: Apply) -> bool:
    return operation(node.outputs[0]) is ops.Cholesky and getattr(node.op, "core_op", node.op).lower


def joined_positions(node: Apply, shapes: list[tuple[int, ...]]) -> np.ndarray:
    """For each element of a joining node's output, its position among all the inputs' elements."""
    sizes = [int(np.prod(shape)) for shape in shapes]
    parts = list(
        map(np.reshape, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), shapes, strict=True)
    )
    return np.concatenate(parts, node.op.axis) if shapes[0] else np.array(parts)


class LinearReader:
    """Reads graphs as forms, for a likelihood of `rows` rows.

    Given `subjects`, only those are coefficients, and no leaf may depend on them.
    """

    def __init__(
        self,
        inspector: Inspector,
        coordinates: Coordinates,
        quantities: Quantities,
        rows: int,
        subjects: frozenset = frozenset(),
    ) -> None:
        self.subjects, self._crossed = subjects, coordinates.crossed
        self._fields = {coordinates.variables[x] for x in {*coordinates.tied, *coordinates.rotated}}
        self._spectra = coordinates.rewrite(list(coordinates.rotated.values()))
        self.inspector, self._quantities, self._rows = inspector, quantities, rows
        self.sampled = frozenset(coordinates.variables.values())
        self._forms: dict[Variable, Form | NotLinear | None] = {}
        self._bundled: dict[Variable, np.ndarray] = {}
        # The signed (Normal, flat or standardised) variables in which each node is linear
        self._signed: dict[Variable, frozenset] = {}
        self._curved: set[Variable] = set()
        for name, variable in coordinates.variables.items():
            block = coordinates.blocks[name]
            numbers = np.arange(block.span.start, block.span.stop) + 1
            self._forms[variable] = Form.of_atoms(atoms_of(ONE, numbers), block.shape)
            if variable in subjects if subjects else coordinates.is_signed(name):
                self._signed[variable] = frozenset([variable])

    def is_sampled(self, variable: Variable) -> bool:
        return not self.sampled.isdisjoint(self.inspector.roots(variable))

    def form(self, variable: Variable) -> Form:
        """The form of `variable`; raises `NotLinear` if it has none."""
        if not self.inspector.roots(variable):
            return Form.fixed(constant(variable))
        if not self.is_sampled(variable):
            return self._quantities.leaf(variable, self.inspector.shape(variable))
        nodes = pending_nodes([variable], self._forms)
        if factors := [x.out for x in nodes if _is_lower_factor(x) and self.is_sampled(x.out)]:
            self._forms.update((x, self._triangle(x)) for x in factors)
            nodes = pending_nodes([variable], self._forms)  # without the covariances
        for node in nodes:
            for output in node.outputs:
                self._forms[output] = self._attempt(output)
        found = self._forms[variable]
        if isinstance(found, NotLinear):
            raise found
        return found or self._leaf(variable)

    def has_form(self, variable: Variable) -> bool:
        try:
            self.form(variable)
        except NotLinear:
            return False
        return True

    def is_linear(self, variable: Variable) -> bool:
        """Whether `variable` has a form that needs no leaf or product of sampled variables."""
        return self.has_form(variable) and variable not in self._curved

    def has_coefficients(self, variable: Variable) -> bool:
        """Whether `variable` is a term of a predictor or a sum of them, perhaps under scales.

        Leaves alone, such as log(p) - log(1 - p), are part of a link.
        """
        if self.inspector.size(variable) == 1 or not self.has_form(variable):
            return False
        return any((split(term.atoms)[1] != ONE).any() for term in self.form(variable).terms)

    def _attempt(self, variable: Variable) -> Form | NotLinear | None:
        """None stands for a leaf, which is made only if something linear goes on to use it."""
        if not self.is_sampled(variable):
            return None
        node, kind = variable.owner, operation(variable)
        rule = self._rule(node, kind) if isinstance(variable.type, pt.TensorType) else None
        if rule is None or not self._curved.isdisjoint(node.inputs):
            self._curved.add(variable)
        if rule is None:
            failures = (self._forms.get(x) for x in node.inputs)
            return next((x for x in failures if isinstance(x, NotLinear)), None)
        self._signed[variable] = frozenset().union(*(self._signed.get(x, ()) for x in node.inputs))
        try:
            with np.errstate(all="ignore"):
                return rule(node)
        except NotLinear as failure:
            return failure
        except _Bilinear:
            del self._signed[variable]
            return None

    def _rule(self, node: Apply, kind: type) -> Callable[[Apply], Form] | None:
        varies = [bool(self.inspector.roots(x)) for x in node.inputs]
        if not node.outputs[0].dtype.startswith("float"):
            return None
        is_batched = hasattr(node.op, "core_op")
        if is_gather(node, self.inspector):
            return self._gather
        if kind in ops.UPDATES and not any(varies[2:]) and not is_batched:
            return self._update
        if kind is ops.Switch and not varies[0]:
            return self._switch
        if kind is ops.CumOp and node.op.mode == "add":
            return self._cumulative_sum
        if kind in ops.DOTS:
            return self._dot
        rules: dict[type, Callable[[Apply], Form]] = {
            ops.Add: lambda node: total([self._operand(x) for x in node.inputs]),
            ops.Sub: lambda node: total(
                [self._operand(node.inputs[0]), self._operand(node.inputs[1]).scaled(-1)]
            ),
            ops.Neg: lambda node: self.form(node.inputs[0]).scaled(-1),
            ops.Cast: lambda node: self.form(node.inputs[0]),
            ops.Mul: lambda node: self._multiply(node.out, node.inputs),
            ops.TrueDiv: lambda node: self._multiply(
                node.out, [node.inputs[0], self._reciprocal(node.inputs[1].astype("float64"))]
            ),
            ops.Sum: self._sum,
            ops.Join: self._join,
            ops.MakeVector: self._join,
        }
        return rules.get(kind)

    def _is_long(self, shape: tuple[int, ...]) -> bool:
        return 1 < self._rows <= max(shape, default=0)

    def _is_crossed(self, variable: Variable) -> bool:
        return not self._crossed.variables.isdisjoint(self.inspector.roots(variable))

    def _leaf(self, variable: Variable) -> Form:
        node, shape = variable.owner, self.inspector.shape(variable)
        if self._is_crossed(variable) or self.subjects & self.inspector.roots(variable):
            raise NotLinear(operation(variable))
        if self._is_long(shape) and variable not in self._spectra:
            if isinstance(node.op, Elemwise) and (moved := self._before_index(node)) is not None:
                return self.form(moved)
            sizes = (np.shape(constant(data)) for data in data_in([variable]))
            if any(map(self._is_long, sizes)):
                raise NotLinear(operation(variable))
        return self._quantities.leaf(variable, shape)

    def _before_index(self, node: Apply) -> Variable | None:
        """f(x[index]) as f(x)[index], which is a small leaf where the first is not."""
        if len(node.inputs) == 1 and operation(node.inputs[0]) is ops.AdvancedSubtensor:
            gather = node.inputs[0].owner
            return gather.op(node.op(gather.inputs[0]), *gather.inputs[1:])
        return None

    def _bundle(self, variable: Variable) -> np.ndarray:
        if variable not in self._bundled:
            self._bundled[variable] = self._quantities.bundle(self.form(variable))
        return self._bundled[variable]

    def _compact(self, variable: Variable) -> Form:
        """The form of `variable` with one atom for each element, ready to be repeated."""
        form = self.form(variable)
        if not form.terms or not form.size:
            return form
        return replace(Form.of_atoms(self._bundle(variable), form.shape), offset=form.offset)

    def _bundled_form(self, form: Form) -> Form:
        return replace(Form.of_atoms(self._quantities.bundle(form), form.shape), offset=form.offset)

    def _operand(self, variable: Variable) -> Form:
        form = self.form(variable)
        is_wide = sum(len(term.atoms) for term in form.terms) > 1
        return self._compact(variable) if form.size == 1 and is_wide else form

    def _gather(self, node: Apply) -> Form:
        form = self.form(node.inputs[0])
        index = rearranged(node, form.positions())
        is_repeating = index.size > form.size and operation(node.out) is not ops.Alloc
        return (self._compact(node.inputs[0]) if is_repeating else form).take(index)

    def _join(self, node: Apply) -> Form:
        forms = [self.form(x) for x in node.inputs]
        return concatenated(forms).take(joined_positions(node, [form.shape for form in forms]))

    def _update(self, node: Apply) -> Form:
        old, new = self.form(node.inputs[0]), self.form(node.inputs[1])
        target = updated_positions(node, old.positions())
        new = new.broadcast(target.shape)
        if node.op.set_instead_of_inc:
            source = np.arange(old.size)
            source[target.ravel()] = old.size + np.arange(new.size)
            return concatenated([old, new]).take(source.reshape(old.shape))
        return total([old, new.added_into(target, old.shape)])

    def _switch(self, node: Apply) -> Form:
        shape = self.inspector.shape(node.out)
        branches = [self.form(x).broadcast(shape) for x in node.inputs[1:]]
        index = branches[0].positions() + np.where(constant(node.inputs[0]), 0, branches[0].size)
        return concatenated(branches).take(index)

    def _triangle(self, factor: Variable) -> Form:
        self._curved.add(factor)
        shape = self.inspector.shape(factor)
        return self._quantities.leaf(factor, shape).scaled(np.tri(shape[-1]))

    def _cumulative_sum(self, node: Apply) -> Form:
        form = self.form(node.inputs[0])
        sums = [sp.eye_array(length) for length in form.shape]
        sums[node.op.axis] = sp.csr_array(np.tri(form.shape[node.op.axis]))
        return form.mapped(sp.csr_array(reduce(sp.kron, sums)), form.shape)

    def _sum(self, node: Apply) -> Form:
        (summand,) = node.inputs
        axes = range(summand.ndim) if node.op.axis is None else node.op.axis
        return self.form(summand).summed(list(axes))

    def _reciprocal(self, divisor: Variable) -> Variable:
        """In a field's prior, as a leaf of its distinct elements only, which are mostly few."""
        if not (self.subjects and self.is_sampled(divisor)) or self.inspector.size(divisor) == 1:
            return pt.reciprocal(divisor)
        matrix, atoms = (form := self.form(divisor)).as_term()
        prints = matrix @ np.random.default_rng(0).uniform(1, 2, len(atoms)) + form.offset
        _, first, kind = np.unique(prints, return_index=True, return_inverse=True)
        return pt.reciprocal(divisor.ravel()[first])[kind.reshape(form.shape)]

    def _multiply(self, result: Variable, operands: list[Variable]) -> Form:
        varying = [x for x in operands if self.inspector.roots(x)]
        fixed = [np.asarray(constant(x), dtype=float) for x in operands if x not in varying]
        form = self._product(result, varying, [self._operand(x) for x in varying])
        return form.scaled(reduce(np.multiply, fixed)) if fixed else form

    def _product(self, result: Variable, operands: list[Variable], forms: list[Form]) -> Form:
        """The operand with signed coefficients, or else the largest, is scaled by the others."""
        if len(operands) == 1:
            return forms[0]
        self._curved.add(result)
        is_table = self._is_long((self.inspector.size(result),))
        if is_table and self._is_crossed(result) and result not in self._crossed.own_scalings:
            raise NotLinear(operation(result))
        if sum(bool(self._signed.get(x)) for x in operands) > 1:
            is_long = self._is_long(self.inspector.shape(result))
            raise NotLinear(operation(result)) if is_long else _Bilinear

        def rank(position: int) -> tuple[bool, int]:
            roots = self.inspector.roots(variable := operands[position]) & self.sampled
            return bool(self._signed.get(variable)), sum(map(self.inspector.size, roots))

        order = sorted(range(len(forms)), key=rank, reverse=True)
        first, *scales = (forms[i] for i in order)
        if not (self.subjects or self._fields.isdisjoint(self._signed.get(operands[order[0]], ()))):
            # A field takes one scale, so 1 - ρ must be one number and not two.
            for k, (scale, i) in enumerate(zip(scales, order[1:], strict=True)):
                if scale.size == 1 and (scale.offset.any() or len(scale.terms) > 1):
                    scales[k] = self._quantities.leaf(operands[i], scale.shape)
        return reduce(lambda form, scale: self._quantities.product(scale, form), scales, first)

    def _dot(self, node: Apply) -> Form:
        left, right = node.inputs
        varies = [bool(self.inspector.roots(x)) for x in node.inputs]
        if all(varies) or max(left.ndim, right.ndim) > 2:
            a, b = self.form(left), self.form(right)
            a, b = a.reshaped((*a.shape, 1)), b.reshaped((*b.shape[:-2], 1, *b.shape[-2:]))
            if all(varies):
                product = self._product(node.out, [left, right], [a, b])
            else:
                form, fixed = (a, b) if varies[0] else (b, a)
                product = form.scaled(
                    np.broadcast_to(fixed.offset, fixed.size).reshape(fixed.shape)
                )
            form = product.summed([len(product.shape) - 2])
            # As one column for each element, a factor's entries become links between effects.
            return self._bundled_form(form) if all(varies) and a.size > FEW_LINKS else form

        variable, data = (left, constant(right).T) if varies[0] else (right, constant(left))
        matrix = sp.csr_array(data, dtype=float) if sp.issparse(data) else data
        form = self.form(variable)
        repeats = form.size // max(matrix.shape[1], 1)
        if repeats != 1:
            pair = (sp.eye_array(repeats), matrix) if varies[0] else (matrix, sp.eye_array(repeats))
            matrix = sp.csr_array(sp.kron(*pair, format="csr"))
        shape = self.inspector.shape(node.out)
        return Form(shape, (Term(matrix, self._bundle(variable)),), form.mapped_offset(matrix))
