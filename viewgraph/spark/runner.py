"""The task runner, through which every job runs Python functions on executors."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from itertools import batched

import pandas as pd
from pyspark import Accumulator, Broadcast
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from viewgraph.core.progress import report_progress
from viewgraph.spark.tables import write_table
from viewgraph.spark.worker import make_iterator_udf, wrap_task
from viewgraph.storage.dataframes import read_table
from viewgraph.storage.paths import StoragePath

type Batches = Iterable[pd.DataFrame]

TASKS_PER_SLOT = 8  # enough for a steady estimate of the remaining time, and to lose little work to a kill
MAX_COLLECTED_ITEM_COUNT = 10_000  # results of `map_items` that the driver holds at once


class TaskRunner(ExitStack):
    """Runs functions on executors and reports their progress. Spark may repeat a call when it retries a task.

    `session` is entered on first use, so a job that finds all its work cached starts no JVM. Leaving the runner's
    `with` block destroys its broadcasts and then exits `session`.
    """

    def __init__(self, session: AbstractContextManager[SparkSession]) -> None:
        super().__init__()
        self._session = session

    @cached_property
    def spark(self) -> SparkSession:
        return self.enter_context(self._session)

    @property
    def slot_count(self) -> int:
        """The number of tasks that can run at once."""
        context = self.spark.sparkContext
        cores_per_task = int(context.getConf().get("spark.task.cpus", "1"))
        return max(1, context.defaultParallelism // cores_per_task)

    def broadcast_value[T](self, value: T) -> Broadcast[T]:
        """Broadcast `value` until the runner closes."""
        broadcast = self.spark.sparkContext.broadcast(value)
        self.callback(broadcast.destroy)
        return broadcast

    def repartition_rows(self, image_index: DataFrame, row_count: int, rows_per_task: tuple[int, int]) -> DataFrame:
        """Split `row_count` rows of an image index into even partitions, keeping neighbours in a file together.

        `rows_per_task` is the minimum and the maximum size of a partition.
        """
        slot_count = self.slot_count
        min_size, max_size = rows_per_task
        size = min(max(row_count / (slot_count * TASKS_PER_SLOT), min_size), max_size)
        task_count = slot_count * max(1, round(row_count / size / slot_count))
        return image_index.repartitionByRange(task_count, "file", "row").sortWithinPartitions("file", "row")

    def map_batches(
        self,
        label: str,
        rows: DataFrame,
        row_count: int,
        function: Callable[[pd.DataFrame], pd.DataFrame],
        schema: str,
        output_directory: StoragePath,
    ) -> DataFrame:
        """Write `function` of each batch of `rows` as a table in `output_directory`, and return that table."""
        with self._track_progress(label, "images", row_count) as done_count:
            write_table(_map_partitions(rows, partial(map, function), schema, done_count), output_directory)
        return read_table(self.spark, output_directory)

    def process_partitions(
        self, label: str, rows: DataFrame, row_count: int, action: Callable[[pd.DataFrame], None], unit: str = "images"
    ) -> None:
        """Call `action` once for each partition of `rows`, in an iterator pandas UDF. Each must fit in memory."""

        def process_partition(batches: Iterator[pd.DataFrame]) -> Iterator[pd.Series]:
            batch_list = list(batches)
            if batch_list:
                action(pd.concat(batch_list, ignore_index=True))
            for batch in batch_list:
                done_count.add(len(batch))
                yield pd.Series(True, batch.index)

        with self._track_progress(label, unit, row_count) as done_count:
            udf = make_iterator_udf(wrap_task(process_partition), "boolean")
            rows.select(udf(F.struct("*"))).write.format("noop").mode("overwrite").save()

    def map_items[T, R](
        self, label: str, unit: str, items: Sequence[T], function: Callable[[T], R], items_per_task: int = 1
    ) -> Iterator[R]:
        """Yield `function` of each of `items`, such as files or clips, in order."""
        with self._track_progress(label, unit, len(items)) as done_count:
            for chunk in batched(items, MAX_COLLECTED_ITEM_COUNT):
                task_count = min(max(len(chunk) // items_per_task, self.slot_count), len(chunk))
                indices = self.spark.range(len(chunk), numPartitions=task_count)
                broadcast = self.spark.sparkContext.broadcast(chunk)
                try:
                    map_partition = partial(_map_indexed_items, function, broadcast)
                    rows = _map_partitions(indices, map_partition, "result binary", done_count).collect()
                finally:
                    broadcast.destroy()
                yield from (pickle.loads(row.result) for row in rows)

    @contextmanager
    def _track_progress(self, label: str, unit: str, total: int) -> Iterator[Accumulator[int]]:
        """Yield a counter for tasks to add to, and report it out of `total` while the block runs."""
        done_count = self.spark.sparkContext.accumulator(0)
        with report_progress(label, total, unit, lambda: done_count.value):
            yield done_count


def _map_partitions(
    rows: DataFrame, function: Callable[[Batches], Batches], schema: str, done_count: Accumulator[int]
) -> DataFrame:
    """Return `function` of each partition of `rows`, lazily. Each row that it consumes is added to `done_count`."""

    def count_rows(batches: Batches) -> Batches:
        for batch in batches:
            yield batch
            done_count.add(len(batch))

    def map_partition(batches: Batches) -> Batches:
        yield from filter(len, function(count_rows(batches)))

    return rows.mapInPandas(wrap_task(map_partition), schema)  # type: ignore[arg-type]


def _map_indexed_items[T](
    function: Callable[[T], object], items: Broadcast[tuple[T, ...]], batches: Batches
) -> Batches:
    for batch in batches:
        yield pd.DataFrame({"result": [pickle.dumps(function(items.value[index])) for index in batch.id]})
