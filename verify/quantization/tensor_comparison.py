"""Compares tensors in parallel, and classifies each mismatch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samebits._pinned.common import progress
from samebits._pinned.runtime.parallel import map_in_threads
from samebits._verify.quantization.causes import assign_causes, matches_version_change
from samebits._verify.quantization.row_comparison import RowComparator
from samebits._verify.quantization.sampling import RowSample
from samebits._verify.quantization.stats import ComparisonStats, MismatchCause
from samebits._verify.quantization.tensor_pairs import TensorPair, coalesce_tensor_reads

_PROBE_WEIGHT_COUNT = 1 << 14
_MAX_CONCURRENT_REQUESTS = 16
# A queued task uses more memory than a row.
_MAX_TASK_COUNT = 4096
type _Plan = Mapping[TensorPair, Sequence[range]]
type StatsByPair = dict[TensorPair, ComparisonStats]


@dataclass(frozen=True)
class TensorComparator:
    """Schedules the row comparisons of one model. `title` labels the progress bar."""

    title: str
    row_comparator: RowComparator
    is_imatrix_missing: bool
    threads: int

    def compare(self, pairs: Sequence[TensorPair], sample: RowSample | None) -> StatsByPair:
        """Compare every row of `pairs`, or only the rows of `sample` and the small tensors."""
        stats_by_pair = self._compare_sampled_rows(pairs, sample) if sample else self._compare_all_rows(pairs)
        for pair, stats in stats_by_pair.items():
            if matches_version_change(pair, stats):
                stats.cause = MismatchCause.LLAMA_CPP_VERSION
        return stats_by_pair

    def _compare_all_rows(self, pairs: Sequence[TensorPair]) -> StatsByPair:
        # Each tensor's first rows identify the build, and detect a wrong source early.
        probe_plan = {pair: [range(min(pair.row_count, 1 + _PROBE_WEIGHT_COUNT // pair.width))] for pair in pairs}
        probe_stats = self._compare_and_classify(probe_plan, {}, small_reads=True)
        plan = {}
        for pair, (probe_rows,) in probe_plan.items():
            is_decided = probe_stats[pair].cause in (MismatchCause.OTHER_WEIGHTS, MismatchCause.NEEDS_IMATRIX)
            plan[pair] = [] if is_decided else list(pair.iter_spans(probe_rows.stop))
            # Probe rows that differed are compared again, since the remaining rows may load extra builds.
            if plan[pair] and probe_stats[pair].mismatch_count:
                plan[pair].append(probe_rows)
                del probe_stats[pair]
        return self._compare_and_classify(plan, probe_stats, small_reads=False)

    def _compare_sampled_rows(self, pairs: Sequence[TensorPair], sample: RowSample) -> StatsByPair:
        plan: dict[TensorPair, list[range]] = {}
        for tensor_index, row in sample.draw([pair.row_count for pair in pairs]):
            plan.setdefault(pairs[tensor_index], []).append(range(row, row + 1))
        small_pairs = [pair for pair in pairs if pair.is_small]
        coalesce_tensor_reads(small_pairs)
        plan |= {pair: list(pair.iter_spans(0)) for pair in small_pairs}
        return self._compare_and_classify(plan, {}, small_reads=True)

    def _compare_and_classify(self, plan: _Plan, previous_stats: StatsByPair, *, small_reads: bool) -> StatsByPair:
        """Compare `plan`. Extra builds are compiled only for mismatches that are sparse and near the source."""
        builds, stats_by_pair = self.row_comparator.builds, self._compare_rows(plan, previous_stats, small_reads)
        assign_causes(stats_by_pair, builds, self.is_imatrix_missing, self.threads)
        retry_plan = {pair: plan[pair] for pair, stats in stats_by_pair.items() if _is_possibly_rounding(stats)}
        if retry_plan and builds.add_extra_builds():
            stats_by_pair |= self._compare_rows(retry_plan, previous_stats, small_reads)
            assign_causes(stats_by_pair, builds, self.is_imatrix_missing, self.threads)
        return stats_by_pair

    def _compare_rows(self, plan: _Plan, previous_stats: StatsByPair, small_reads: bool) -> StatsByPair:
        spans_per_task = 1 + sum(map(len, plan.values())) // _MAX_TASK_COUNT
        tasks = [
            (pair, spans[start : start + spans_per_task])
            for pair, spans in plan.items()
            for start in range(0, len(spans), spans_per_task)
        ]
        is_remote = any(side.shard.source.remote for pair in plan for side in (pair.quant, pair.source))
        threads = max(self.threads, _MAX_CONCURRENT_REQUESTS) if is_remote and small_reads else self.threads
        weight_count = sum(len(rows) * pair.width for pair, spans in tasks for rows in spans)
        with progress.track_bytes(self.title, weight_count) as advance:

            def run_task(task: tuple[TensorPair, Sequence[range]]) -> ComparisonStats:
                pair, spans = task
                stats = self.row_comparator.compare(pair, spans)
                advance(stats.row_count * pair.width)
                return stats

            results = map_in_threads(run_task, tasks, threads)
        stats_by_pair = {pair: previous_stats.get(pair, ComparisonStats()) for pair in plan}
        for (pair, _), stats in zip(tasks, results, strict=True):
            stats_by_pair[pair] += stats
        return stats_by_pair


def _is_possibly_rounding(stats: ComparisonStats) -> bool:
    is_sparse_and_near = bool(stats.worst_blocks) and not stats.is_mostly_mismatched and not stats.is_mostly_far
    return stats.cause is MismatchCause.ROUNDING or (stats.cause is MismatchCause.CHANGED and is_sparse_and_near)
