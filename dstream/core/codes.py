"""The catalog of error codes. Call a code to make its error: `raise codes.MISSING_WATERMARK(cause, remedy)`.

A code is one kind of fault that a user handles in one way. Once released it keeps its name; messages may change.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

from dstream.core.errors import (
    BatchFailed,
    CheckpointError,
    DivergedTask,
    DStreamError,
    InputError,
    JobError,
    OutputError,
    StateMismatch,
    StorageRefused,
    Superseded,
    Unavailable,
    UserCodeError,
)

Error = TypeVar("Error", bound=DStreamError)


@dataclass
class Code(Generic[Error]):
    """An error code, with its exception class and its meaning. It is named after its variable."""

    kind: type[Error]
    meaning: str
    name: str = ""

    def __call__(self, cause: str, remedy: str | None = None) -> Error:
        """The error to raise."""
        return self.kind(cause, remedy, code=self.name)


INVALID_JOB = Code(JobError, "The job cannot run as written, and no other code says why.")
INVALID_ARGUMENT = Code(JobError, "An argument has the wrong type or value.")
INVALID_DURATION = Code(JobError, "A duration cannot be read, is out of range, or does not fit the batch interval.")
INVALID_SETTING = Code(JobError, "A setting is unknown.")
INVALID_NAME = Code(JobError, "A step, column, table or accumulator cannot have this name.")
INVALID_SCHEMA = Code(JobError, "A schema cannot be parsed, or does not suit the format.")
INVALID_WINDOW = Code(JobError, "A window's size, slide or use is not valid.")
INVALID_EXPRESSION = Code(JobError, "A SQL expression cannot be resolved, or is not allowed where it stands.")
INVALID_CONNECTOR = Code(JobError, "A custom source or sink breaks the connector contract.")
INVALID_MODEL = Code(JobError, "A model or estimator is not set up for what it is asked to do.")
INVALID_STATE = Code(JobError, "The context, job or RDD is not in a state that allows this call.")
PARSE_ERROR = Code(JobError, "SQL text has a syntax error.")
COLUMN_NOT_FOUND = Code(JobError, "A table or stream has no column of this name.")
TABLE_NOT_FOUND = Code(JobError, "A query names a stream or table that it was not given.")
STEP_NOT_FOUND = Code(JobError, "No step, state or planned input has this name.")
DUPLICATE_COLUMN = Code(JobError, "Two columns would have the same name.")
DUPLICATE_NAME = Code(JobError, "Two steps, tables or accumulators have the same name.")
TYPE_MISMATCH = Code(JobError, "A column or value has a type that does not fit its use.")
UNSUPPORTED_TYPE = Code(JobError, "A stream, key or sink cannot hold values of this type.")
UNSUPPORTED_JOIN = Code(JobError, "A streaming join of this kind or with this condition is not supported.")
UNSUPPORTED_QUERY = Code(JobError, "The query is valid SQL, but its result cannot be maintained over a stream.")
UNSUPPORTED_FEATURE = Code(JobError, "This part of PySpark, format or destination is not supported.")
UPDATING_INPUT_UNSUPPORTED = Code(JobError, "An operation or sink does not support an updating input (retractions).")
NONDETERMINISTIC_EXPRESSION = Code(JobError, "An expression could give another value for the same row.")
INCOMPATIBLE_UNION = Code(JobError, "The inputs of a union differ in their columns or watermarks.")
MISSING_WATERMARK = Code(JobError, "An operation needs event time, and its input has no watermark.")
MISSING_UPSERT_KEY = Code(JobError, "An upserting sink is not given the key by which the stream updates its rows.")
MISSING_SCHEMA = Code(JobError, "No schema was given, and none can be inferred.")
MISSING_DEPENDENCY = Code(JobError, "A feature needs a package that is not installed.")
MISSING_CHECKPOINT = Code(JobError, "A feature needs a checkpoint, and none is set.")
LIMIT_EXCEEDED = Code(JobError, "A size or count is past one of dstream's limits, or the destination's.")
CONTEXT_MISMATCH = Code(JobError, "A stream, table or model belongs to another context.")
PARTITION_MISMATCH = Code(JobError, "Two RDDs that are zipped are not partitioned alike.")
NOT_SERIALIZABLE = Code(JobError, "A function or object cannot be pickled, or restored after a restart.")
NOTHING_TO_RUN = Code(JobError, "A script starts no job, or the job has no output.")
JOB_FINISHED = Code(JobError, "A job that has finished for good has new input.")
BATCH_NOT_RETAINED = Code(JobError, "The checkpoint does not hold this batch.")
READ_ONLY = Code(JobError, "A script that is only being inspected tried to change the job's checkpoint or output.")
CANNOT_CONNECT = Code(JobError, "The Dask scheduler cannot be reached at this address, or with these certificates.")
CLUSTER_MISMATCH = Code(JobError, "A worker or the scheduler lacks the driver's versions, modules or storage.")
CANNOT_SERVE_UI = Code(JobError, "The job's page cannot listen at this address.")

INCOMPATIBLE_STATE = Code(StateMismatch, "A step has changed in a way that its saved state does not allow.")
UNCLAIMED_STATE = Code(StateMismatch, "The checkpoint holds state that no step of the job claims.")
AMBIGUOUS_STATE = Code(StateMismatch, "Saved state could belong to more than one step.")
SINK_CHANGED = Code(StateMismatch, "A sink was removed, moved or brought back, so its output would have a gap.")
PYTHON_MISMATCH = Code(StateMismatch, "Saved state holds a function that another version of Python compiled.")

CHECKPOINT_CORRUPT = Code(CheckpointError, "A file of the checkpoint is damaged or missing.")
CHECKPOINT_NOT_FOUND = Code(CheckpointError, "There is no checkpoint at this path, or it was removed.")
CHECKPOINT_TOO_NEW = Code(CheckpointError, "The checkpoint has a format that only a later release reads.")
GRAPH_UNREADABLE = Code(CheckpointError, "The graph that getOrCreate saved cannot be loaded.")

READ_FAILED = Code(InputError, "An input cannot be read.")
PATH_NOT_FOUND = Code(InputError, "An input path is empty or does not exist.")
INPUT_CHANGED = Code(InputError, "Input that was planned or read has since been changed or removed.")
MALFORMED_RECORD = Code(
    InputError, "A record cannot be parsed, and the source updates a table or is set to fail on it."
)
ALL_RECORDS_REJECTED = Code(InputError, "Every record of a source's first input would be rejected.")
SCHEMA_MISMATCH = Code(InputError, "The input does not fit the source's schema.")
UNSUPPORTED_CHANGE = Code(InputError, "A change data capture stream has an event that cannot be applied.")
OFFSET_OUT_OF_RANGE = Code(InputError, "A starting offset, partition or version is not in the topic or table.")
DATA_LOSS = Code(InputError, "Kafka has dropped messages that the job has not yet processed.")
TABLE_CHANGED = Code(InputError, "A Delta table that is read as appends has deleted or updated rows.")
HISTORY_MISSING = Code(InputError, "A Delta table no longer has the versions or files that the job must go on from.")

WRITE_FAILED = Code(OutputError, "The destination refuses the job's output.")
OUTPUT_EXISTS = Code(OutputError, "The destination already holds data that this job did not write.")
OUTPUT_MISSING = Code(OutputError, "Output that the job wrote has gone, or workers do not share its storage.")
INCOMPATIBLE_TARGET = Code(OutputError, "The target table or topic has columns, keys or features that do not fit.")
TRANSACTIONS_UNAVAILABLE = Code(OutputError, "Kafka's brokers or ACLs allow no transactions.")
OUTPUT_IN_DOUBT = Code(OutputError, "Kafka no longer records whether a batch was sent before a crash.")
STALE_CHECKPOINT = Code(OutputError, "The output is ahead of the checkpoint, which seems to be an old copy.")

SERVICE_UNAVAILABLE = Code(Unavailable, "Storage, a database, Kafka or another outside system does not answer.")
CLUSTER_UNAVAILABLE = Code(Unavailable, "The Dask scheduler does not answer, or no worker can take tasks.")
RESULTS_LOST = Code(Unavailable, "A worker was lost with results that the batch needs.")
STORAGE_FULL = Code(Unavailable, "A disk or a quota is full.")
KAFKA_ACCESS_DENIED = Code(Unavailable, "Kafka refuses the login, or access to a topic.")
PRODUCER_FENCED = Code(Unavailable, "Kafka has fenced the sink's producer, which connects again.")
TOPIC_NOT_FOUND = Code(Unavailable, "Kafka has no such topic.")
OUTAGE_TIMEOUT = Code(Unavailable, "The job gave up, or was stopped, while it waited for an outage to end.")

STORAGE_REFUSED = Code(StorageRefused, "Storage refuses a request, or the path cannot be used.")
BUCKET_NOT_FOUND = Code(StorageRefused, "The bucket does not exist.")
PERMISSION_DENIED = Code(StorageRefused, "Storage denies access.")
UNSUPPORTED_STORAGE = Code(StorageRefused, "The storage cannot create a file exactly once, which fencing needs.")

USER_CODE_FAILED = Code(UserCodeError, "A function or SQL expression of the job raised an error.")
TASK_KILLED_WORKERS = Code(UserCodeError, "Several workers in turn died while they ran one task.")
INVALID_FEATURES = Code(UserCodeError, "A model cannot train on a row, or score it.")
MODEL_DIVERGED = Code(UserCodeError, "Training has diverged.")

BATCH_FAILED = Code(BatchFailed, "A batch failed at every attempt, and nothing of it was committed.")
DRIVER_FENCED = Code(Superseded, "A newer driver has taken over the checkpoint.")
TASK_DIVERGED = Code(DivergedTask, "Two executions of one task both reached the results.")
BATCH_CLEANED = Code(DStreamError, "A running job deleted an old batch while it was being read.")
UNCLASSIFIED = Code(DStreamError, "Code outside dstream raised the base class.")

CATALOG = {name: code for name, code in globals().items() if isinstance(code, Code)}
for _name, _code in CATALOG.items():
    _code.name = _name
