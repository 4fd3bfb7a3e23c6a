"""Runs one utterance through a list of steps. Workers and `Recipe.apply` share this code."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache
from time import perf_counter
from typing import Any

import numpy as np

from cepmill.pipeline.data import Observations
from cepmill.pipeline.graph import Node
from cepmill.pipeline.models import Fitted
from cepmill.pipeline.ports import MAIN, method_of, takes_context
from cepmill.pipeline.spec import FRAME_KINDS, Kind, Spec
from cepmill.pipeline.stage import Context, Estimator, Model

Values = dict[str, Any]
"""One utterance's value of each step, by `Node.id`."""

# Once glibc has freed a block this large, it keeps smaller ones for reuse (see mallopt(3)).
# Otherwise each utterance's arrays go back to the kernel, and a fifth of the time to page faults.
np.empty(31 << 20, np.uint8)


class Program:
    """Steps in running order, with everything worked out that does not depend on the utterance.

    The step `observe`, if given, yields its estimator's observation. Any other estimator is fitted
    on the utterance alone.
    """

    def __init__(
        self,
        nodes: Iterable[Node],
        keep: Collection[Node],
        models: Mapping[Node, Model],
        observe: Node | None = None,
    ):
        self.nodes = list(nodes)
        self.observes = observe is not None
        self.seconds = [0.0] * len(self.nodes)
        """Time spent in each step so far."""
        self._models = {node.id: model for node, model in models.items()}
        last_use = {parent: node for node in self.nodes for parent in node.row_parents}
        self._steps = [
            (
                node,
                _bind(node) if node == observe else _complete(node, _bind(node), models),
                frozenset(parent.id for parent in node.row_parents),
                [p.id for p in node.row_parents if last_use[p] == node and p not in keep],
            )
            for node in self.nodes
        ]

    def run(self, values: Values, fields: Mapping[str, Any]) -> list[tuple[Node, Exception]]:
        """Add the steps' results to `values`, and drop those that are neither kept nor needed.

        Returns the steps that raised. Their descendants are passed over, and the others go on.
        """
        faults: list[tuple[Node, Exception]] = []
        values.update(self._models)
        for i, (node, call, parents, spent) in enumerate(self._steps):
            if faults and not parents <= values.keys():
                continue
            began = perf_counter()
            try:
                values[node.id] = call(values, fields)
            except Exception as error:
                faults.append((node, error))
            self.seconds[i] += perf_counter() - began
            for parent in spent:
                del values[parent]
        return faults


Call = Callable[[Values, Mapping[str, Any]], Any]


def _bind(node: Node) -> Call:
    operation, cls = node.operation, type(node.operation)
    method = getattr(operation, method_of(cls))
    others = {port: ids for port, ids in node.arguments(lambda p: p.id).items() if ids is not None}
    main = others.pop(MAIN)
    spec, names = node.main.spec, operation.fields
    seed = node.seed if operation.random else None
    with_context = takes_context(cls)
    foreign = bool(cls.code_key)

    def fetch(values: Values, ids: str | list[str]) -> Any:
        if isinstance(ids, list):
            return [fetch(values, one) for one in ids]
        value = values[ids]  # a user's stage may write into its input, so it gets a copy
        return value.copy() if foreign and isinstance(value, np.ndarray) else value

    def call(values: Values, fields: Mapping[str, Any]) -> Any:
        named = {port: fetch(values, ids) for port, ids in others.items()}
        if with_context:
            named["context"] = Context(spec, {name: fields.get(name) for name in names}, seed)
        return method(fetch(values, main), **named)

    return call


def _complete(node: Node, call: Call, models: Mapping[Node, Model]) -> Call:
    model = node.model_class
    if model:
        return lambda *row: fit_here(node, [call(*row)], models).load(model)
    spec = node.spec
    return lambda values, fields: _conform(call(values, fields), spec)


def load_model(fitted: Fitted, model: type[Model] | None) -> Model:
    """A model, unpacked once in each process."""
    return _load(fitted, model or Model)


_load: Callable[..., Model] = lru_cache(maxsize=64)(Fitted.load)


def fit_here(node: Node, observations: Iterable[Any], models: Mapping[Node, Model]) -> Fitted:
    """Fit a step in this process, on observations that can be iterated again and again."""
    data = Observations(observations, node.main.spec, node.seed, model_inputs(node, models))
    return Fitted.of(estimator_of(node).fit(data))


def estimator_of(node: Node) -> Estimator:
    """The operation of a step that fits a model."""
    if not isinstance(node.operation, Estimator):
        raise TypeError(f"step {node.name!r} fits no model")
    return node.operation


def model_inputs(node: Node, models: Mapping[Node, Model]) -> dict[str, Model]:
    """A step's inputs that are shared models, by port."""
    return {port: models[nodes[0]] for port, nodes in node.inputs.items() if nodes[0].shared}


def _conform(value: Any, spec: Spec) -> Any:
    """The result as it would come back from the store, so that caching changes no bit."""
    if spec.kind is Kind.TEXT:
        if not isinstance(value, str):
            raise TypeError(f"the stage returned {type(value).__name__}, not text")
        return value
    if value is None or np.iscomplexobj(value):
        raise TypeError(f"the stage returned {'None' if value is None else 'complex numbers'}")
    array = np.asarray(value, np.int32 if spec.kind is Kind.LABELS else np.float32, order="C")
    frame = (spec.width,) if spec.kind in FRAME_KINDS else ()
    if array.shape[1:] != frame or not array.ndim:
        promised = ", ".join(map(str, ("frames", *frame)))
        raise ValueError(
            f"the stage returned shape {array.shape}, not ({promised}); "
            "a stage that changes the kind or width must say so in `describe`"
        )
    return array
