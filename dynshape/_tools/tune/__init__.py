"""`dynshape.tune`: chooses buckets from real traffic."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

from tqdm import tqdm

from dynshape._config.buckets import Buckets, Follows, PerSize
from dynshape._config.settings import from_argument
from dynshape._errors import ConfigError
from dynshape._session import InferenceSession
from dynshape._tools.explain import analyze
from dynshape._tools.traffic import InMemorySizes, read_traffic, traffic_from_memory
from dynshape._tools.tune.joint import MOST_COMBINATIONS, JointSearch
from dynshape._tools.tune.measure import measure_latency
from dynshape._tools.tune.problem import Choice, Problem
from dynshape._tools.tune.scope import Dims, ModelDims, TuningScope, known_dims
from dynshape._tools.tune.search import Search, fewest
from dynshape._tools.tune.tuning import Tuning, combinations

_MOST_BUCKETS = 1024
_LARGEST_MULTIPLE = 2**31


def tune(
    sizes: str | os.PathLike[str] | InMemorySizes,
    *,
    buckets: int | None = None,
    max_waste: float | None = None,
    joint: bool = False,
    multiple_of: int | Mapping[str, int] = 1,
    dims: Mapping[str, int | str | Sequence[int]] | str | None = None,
    model: str | os.PathLike[str] | bytes | None = None,
    measure: bool = False,
    providers: Sequence[str | tuple[str, dict[str, Any]]] | None = None,
    provider_options: Sequence[dict[str, Any]] | None = None,
    progress: bool = False,
) -> Tuning:
    """Choose the buckets that serve some traffic at the least cost.

    >>> tune({"sequence_length": [9, 10, 12, 12, 60, 64]}, buckets=2).dims
    {'sequence_length': [12, 64]}

    Args:
        sizes: A traffic file, as `InferenceSession.save_traffic` writes it; a dict with a list of
            sizes for each dim; or, for one dim, a list or a `Counter` of sizes.
        buckets: The most buckets to use. With several dims, it counts their combinations.
        max_waste: Use the fewest buckets that waste at most this, where 1.0 is no waste.
        joint: Choose combinations of sizes, for `buckets=`, instead of sizes for each dim.
        multiple_of: Align the buckets of every tuned dim, or of those named.
        dims: Buckets to keep as they are, or `"auto:512"` to tune a dim and end it at 512.
            A dict by dim name, or text in the syntax of `DYNSHAPE_DIMS`.
        model: Match the sizes to this model's dims, and respect its limits.
        measure: Minimise the model's latency instead of the padded size.
        providers: Where to measure, as for `InferenceSession`.
        provider_options: As for `InferenceSession`.
        progress: Show progress bars on standard error during long work.

    Raises:
        ConfigError: The traffic cannot be read, or no buckets meet the settings.
    """
    most = MOST_COMBINATIONS if joint else _MOST_BUCKETS
    _check_goal(buckets, max_waste, most)
    for step in multiple_of.values() if isinstance(multiple_of, Mapping) else [multiple_of]:
        _check_count("multiple_of", step, _LARGEST_MULTIPLE)
    if measure and model is None:
        raise ConfigError("measuring latency needs a model to run")

    specs = _specs(dims)
    facts = None if model is None else _analyze(model, specs)
    known = known_dims([*specs, *(multiple_of if isinstance(multiple_of, Mapping) else ())], facts)
    if isinstance(sizes, str | os.PathLike):
        traffic = read_traffic(sizes, known, progress=progress)
    else:
        traffic = traffic_from_memory(sizes, known)
    scope = TuningScope(traffic, specs, multiple_of, facts)
    problem, untuned = scope.problem(), scope.untuned()
    budget = _budget(int(buckets or most), untuned)

    if measure and model is not None:

        def open_session(knots: dict[str, list[int]]) -> InferenceSession:
            return InferenceSession(
                model,
                providers=providers,
                provider_options=provider_options,
                dims={**untuned, **knots},
                max_loaded=1,
                check=False,
            )

        problem = replace(problem, cost=measure_latency(problem, open_session, progress))

    with tqdm(desc="searching", unit=" steps", delay=1, leave=False, disable=not progress) as bar:
        grids = Search(problem, bar.update)
        search = JointSearch(problem, scope.corner(problem), grids, bar.update) if joint else grids
        if max_waste is None:
            choice = search.cheapest(budget)
        else:
            choice = _within(problem, search.cheapest, max_waste, budget, most)
        if isinstance(choice, tuple):
            tuned = {problem.names[dim]: choice[dim].tolist() for dim in problem.free}
            return Tuning(tuned | untuned, problem.waste(choice), problem, choice)
        names = [problem.names[dim] for dim in problem.free]
        listed = [dict(zip(names, sizes, strict=True)) for sizes in choice.tolist()]
        return Tuning(untuned, problem.waste(choice), problem, grids.cheapest(len(listed)), listed)


def _check_goal(buckets: object, max_waste: object, most: int) -> None:
    if buckets is None and max_waste is None:
        raise ConfigError("say what to tune for: a number of buckets, a maximum waste, or both")
    if buckets is not None:
        _check_count("buckets", buckets, most)
    if max_waste is not None and not (isinstance(max_waste, Real) and float(max_waste) >= 1):
        raise ConfigError(
            f"the maximum waste is padded over real cost, so it must be a number of at least 1, "
            f"not {max_waste!r}; for 20% more than the real cost, write 1.2"
        )


def _check_count(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise ConfigError(f"{name} must be a whole number from 1 to {most}, not {value!r}")


def _specs(dims: Mapping[str, object] | str | None) -> dict[str, Buckets]:
    specs = {}
    for setting in from_argument(dims):
        if not isinstance(setting.key, str):
            raise ConfigError(
                f"{setting.where}: traffic is recorded by dim name, so give the name, "
                "not an axis number"
            )
        specs[setting.key] = setting.buckets
    return specs


def _analyze(model: str | os.PathLike[str] | bytes, specs: Mapping[str, Buckets]) -> ModelDims:
    # Only these settings can change what the analysis finds.
    dims = {name: str(spec) for name, spec in specs.items() if isinstance(spec, PerSize | Follows)}
    report = analyze(model, dims=dims or None)
    return ModelDims(report.verdicts, report.limits, report.follows)


def _budget(total: int, untuned: Dims) -> int:
    """The combinations left to the tuned dims, once the fixed dims have theirs."""
    fixed = combinations(untuned)
    if fixed > total:
        shares = (f"{len(b)} of {name}" for name, b in untuned.items() if isinstance(b, list))
        raise ConfigError(
            f"the budget of {total} buckets counts combinations, and the dims that are not tuned "
            f"already make {fixed} ({' times '.join(shares)}); raise it, or give them fewer"
        )
    return total // fixed


def _within(
    problem: Problem, cheapest: Callable[[int], Choice], max_waste: float, budget: int, most: int
) -> Choice:
    floor = problem.waste(problem.candidates)
    if floor > max_waste and not math.isclose(floor, max_waste):
        raise ConfigError(
            f"no buckets can meet a maximum waste of {max_waste:g}: the multiples and fixed "
            f"dims alone waste {floor:.4g}"
        )
    if (choice := fewest(problem, cheapest, max_waste, budget)) is not None:
        return choice
    raise ConfigError(
        f"a maximum waste of {max_waste:g} needs more than {budget} tuned buckets, whose best "
        f"wastes {problem.waste(cheapest(budget)):.6g}; allow more waste"
        + (" or more buckets" if budget < most else "")
    )
