from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
ENCODING_BFLOAT16: Encoding
ENCODING_FLOAT16: Encoding
ENCODING_PIXELS: Encoding
ENCODING_UNSPECIFIED: Encoding

class Address(_message.Message):
    __slots__ = ["blend", "epoch", "offset", "order", "seed", "size"]
    BLEND_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    blend: Blend
    epoch: int
    offset: int
    order: OrderChoice
    seed: int
    size: int
    def __init__(self, seed: _Optional[int] = ..., epoch: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., order: _Optional[_Union[OrderChoice, _Mapping]] = ..., blend: _Optional[_Union[Blend, _Mapping]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ["buffer", "constant", "dtype", "form", "pixels", "shape"]
    class Form(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    class Pixels(_message.Message):
        __slots__ = ["channel_axis", "mean", "std"]
        CHANNEL_AXIS_FIELD_NUMBER: _ClassVar[int]
        MEAN_FIELD_NUMBER: _ClassVar[int]
        STD_FIELD_NUMBER: _ClassVar[int]
        channel_axis: int
        mean: _containers.RepeatedScalarFieldContainer[float]
        std: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, mean: _Optional[_Iterable[float]] = ..., std: _Optional[_Iterable[float]] = ..., channel_axis: _Optional[int] = ...) -> None: ...
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    CONSTANT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    FORM_NUMPY: Array.Form
    FORM_NUMPY_SCALAR: Array.Form
    FORM_TENSOR: Array.Form
    FORM_UNSPECIFIED: Array.Form
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    constant: bytes
    dtype: str
    form: Array.Form
    pixels: Array.Pixels
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, form: _Optional[_Union[Array.Form, str]] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., buffer: _Optional[int] = ..., constant: _Optional[bytes] = ..., pixels: _Optional[_Union[Array.Pixels, _Mapping]] = ...) -> None: ...

class BatchRequest(_message.Message):
    __slots__ = ["address", "client", "constants", "dataset", "encodings", "sequence", "signature"]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    CONSTANTS_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    ENCODINGS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    address: Address
    client: str
    constants: _containers.RepeatedScalarFieldContainer[bytes]
    dataset: str
    encodings: _containers.RepeatedScalarFieldContainer[Encoding]
    sequence: int
    signature: str
    def __init__(self, dataset: _Optional[str] = ..., address: _Optional[_Union[Address, _Mapping]] = ..., signature: _Optional[str] = ..., encodings: _Optional[_Iterable[_Union[Encoding, str]]] = ..., constants: _Optional[_Iterable[bytes]] = ..., client: _Optional[str] = ..., sequence: _Optional[int] = ...) -> None: ...

class Blend(_message.Message):
    __slots__ = ["offset", "shares", "shuffles_turns"]
    class Share(_message.Message):
        __slots__ = ["order_key", "source", "taken", "weight"]
        ORDER_KEY_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        TAKEN_FIELD_NUMBER: _ClassVar[int]
        WEIGHT_FIELD_NUMBER: _ClassVar[int]
        order_key: str
        source: str
        taken: int
        weight: int
        def __init__(self, source: _Optional[str] = ..., weight: _Optional[int] = ..., taken: _Optional[int] = ..., order_key: _Optional[str] = ...) -> None: ...
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SHUFFLES_TURNS_FIELD_NUMBER: _ClassVar[int]
    offset: int
    shares: _containers.RepeatedCompositeFieldContainer[Blend.Share]
    shuffles_turns: bool
    def __init__(self, shares: _Optional[_Iterable[_Union[Blend.Share, _Mapping]]] = ..., offset: _Optional[int] = ..., shuffles_turns: bool = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ["data"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ["batch_size", "dataset", "shuffle", "snapshots", "wants_classes", "world_size"]
    class SnapshotsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    WANTS_CLASSES_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    dataset: str
    shuffle: bool
    snapshots: _containers.ScalarMap[str, str]
    wants_classes: bool
    world_size: int
    def __init__(self, dataset: _Optional[str] = ..., shuffle: bool = ..., batch_size: _Optional[int] = ..., world_size: _Optional[int] = ..., snapshots: _Optional[_Mapping[str, str]] = ..., wants_classes: bool = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ["classes", "crashes", "denied", "drop_last", "evaluation", "identity_json", "length", "notices", "old_defaults", "order", "order_name", "packed", "pad", "relabelling", "run", "settings", "settings_json", "signature", "sources", "starting", "unit", "worker"]
    class OldDefaultsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    CRASHES_FIELD_NUMBER: _ClassVar[int]
    DENIED_FIELD_NUMBER: _ClassVar[int]
    DROP_LAST_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_JSON_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    OLD_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    ORDER_NAME_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    PAD_FIELD_NUMBER: _ClassVar[int]
    RELABELLING_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    STARTING_FIELD_NUMBER: _ClassVar[int]
    UNIT_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    classes: _containers.RepeatedScalarFieldContainer[str]
    crashes: _containers.RepeatedScalarFieldContainer[str]
    denied: int
    drop_last: bool
    evaluation: bool
    identity_json: str
    length: int
    notices: _containers.RepeatedScalarFieldContainer[str]
    old_defaults: _containers.ScalarMap[str, str]
    order: OrderChoice
    order_name: str
    packed: bool
    pad: bool
    relabelling: str
    run: int
    settings: _containers.RepeatedCompositeFieldContainer[Setting]
    settings_json: str
    signature: str
    sources: _containers.RepeatedCompositeFieldContainer[SourceDescription]
    starting: Progress
    unit: int
    worker: Worker
    def __init__(self, worker: _Optional[_Union[Worker, _Mapping]] = ..., starting: _Optional[_Union[Progress, _Mapping]] = ..., signature: _Optional[str] = ..., identity_json: _Optional[str] = ..., settings_json: _Optional[str] = ..., order: _Optional[_Union[OrderChoice, _Mapping]] = ..., order_name: _Optional[str] = ..., length: _Optional[int] = ..., unit: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[SourceDescription, _Mapping]]] = ..., evaluation: bool = ..., drop_last: bool = ..., pad: bool = ..., notices: _Optional[_Iterable[str]] = ..., crashes: _Optional[_Iterable[str]] = ..., denied: _Optional[int] = ..., relabelling: _Optional[str] = ..., packed: bool = ..., run: _Optional[int] = ..., settings: _Optional[_Iterable[_Union[Setting, _Mapping]]] = ..., old_defaults: _Optional[_Mapping[str, str]] = ..., classes: _Optional[_Iterable[str]] = ...) -> None: ...

class Doubt(_message.Message):
    __slots__ = ["count", "fix", "names", "what"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FIX_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    WHAT_FIELD_NUMBER: _ClassVar[int]
    count: int
    fix: str
    names: _containers.RepeatedScalarFieldContainer[bytes]
    what: str
    def __init__(self, what: _Optional[str] = ..., fix: _Optional[str] = ..., count: _Optional[int] = ..., names: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ["batch", "buffer_sizes", "cache_hits", "compute_seconds", "doubts", "names", "positions", "queue_seconds", "read_seconds", "substitutions", "worker"]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    BUFFER_SIZES_FIELD_NUMBER: _ClassVar[int]
    CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DOUBTS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    READ_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SUBSTITUTIONS_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    batch: Value
    buffer_sizes: _containers.RepeatedScalarFieldContainer[int]
    cache_hits: int
    compute_seconds: float
    doubts: _containers.RepeatedCompositeFieldContainer[Doubt]
    names: _containers.RepeatedScalarFieldContainer[bytes]
    positions: _containers.RepeatedScalarFieldContainer[int]
    queue_seconds: float
    read_seconds: float
    substitutions: _containers.RepeatedCompositeFieldContainer[Substitution]
    worker: Worker
    def __init__(self, batch: _Optional[_Union[Value, _Mapping]] = ..., buffer_sizes: _Optional[_Iterable[int]] = ..., names: _Optional[_Iterable[bytes]] = ..., positions: _Optional[_Iterable[int]] = ..., substitutions: _Optional[_Iterable[_Union[Substitution, _Mapping]]] = ..., worker: _Optional[_Union[Worker, _Mapping]] = ..., cache_hits: _Optional[int] = ..., queue_seconds: _Optional[float] = ..., read_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., doubts: _Optional[_Iterable[_Union[Doubt, _Mapping]]] = ...) -> None: ...

class Items(_message.Message):
    __slots__ = ["keys", "type_name", "values"]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TYPE_NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedCompositeFieldContainer[Value]
    type_name: str
    values: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, values: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., keys: _Optional[_Iterable[_Union[Value, _Mapping]]] = ..., type_name: _Optional[str] = ...) -> None: ...

class OrderChoice(_message.Message):
    __slots__ = ["batch_size", "replicas", "shuffle", "world_size"]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    replicas: int
    shuffle: bool
    world_size: int
    def __init__(self, shuffle: bool = ..., batch_size: _Optional[int] = ..., world_size: _Optional[int] = ..., replicas: _Optional[int] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ["activity", "done", "task", "total"]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    activity: int
    done: int
    task: str
    total: int
    def __init__(self, task: _Optional[str] = ..., done: _Optional[int] = ..., total: _Optional[int] = ..., activity: _Optional[int] = ...) -> None: ...

class Setting(_message.Message):
    __slots__ = ["key", "released_default", "value"]
    KEY_FIELD_NUMBER: _ClassVar[int]
    RELEASED_DEFAULT_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: str
    released_default: str
    value: str
    def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ..., released_default: _Optional[str] = ...) -> None: ...

class SourceDescription(_message.Message):
    __slots__ = ["config_key", "fingerprint", "length", "name", "records", "spot_check", "weight"]
    CONFIG_KEY_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    SPOT_CHECK_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    config_key: str
    fingerprint: str
    length: int
    name: str
    records: int
    spot_check: str
    weight: int
    def __init__(self, name: _Optional[str] = ..., fingerprint: _Optional[str] = ..., length: _Optional[int] = ..., weight: _Optional[int] = ..., spot_check: _Optional[str] = ..., records: _Optional[int] = ..., config_key: _Optional[str] = ...) -> None: ...

class Substitution(_message.Message):
    __slots__ = ["denied", "name", "reason", "replacement"]
    DENIED_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    denied: bool
    name: bytes
    reason: str
    replacement: bytes
    def __init__(self, name: _Optional[bytes] = ..., replacement: _Optional[bytes] = ..., reason: _Optional[str] = ..., denied: bool = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ["array", "attribute_dict", "big_integer", "boolean", "bytes_buffer", "dataclass", "dict", "integer", "list", "named_tuple", "real", "text", "tuple"]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTE_DICT_FIELD_NUMBER: _ClassVar[int]
    BIG_INTEGER_FIELD_NUMBER: _ClassVar[int]
    BOOLEAN_FIELD_NUMBER: _ClassVar[int]
    BYTES_BUFFER_FIELD_NUMBER: _ClassVar[int]
    DATACLASS_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    NAMED_TUPLE_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    array: Array
    attribute_dict: Items
    big_integer: str
    boolean: bool
    bytes_buffer: int
    dataclass: Items
    dict: Items
    integer: int
    list: Items
    named_tuple: Items
    real: float
    text: bytes
    tuple: Items
    def __init__(self, boolean: bool = ..., integer: _Optional[int] = ..., big_integer: _Optional[str] = ..., real: _Optional[float] = ..., text: _Optional[bytes] = ..., bytes_buffer: _Optional[int] = ..., array: _Optional[_Union[Array, _Mapping]] = ..., list: _Optional[_Union[Items, _Mapping]] = ..., tuple: _Optional[_Union[Items, _Mapping]] = ..., dict: _Optional[_Union[Items, _Mapping]] = ..., attribute_dict: _Optional[_Union[Items, _Mapping]] = ..., named_tuple: _Optional[_Union[Items, _Mapping]] = ..., dataclass: _Optional[_Union[Items, _Mapping]] = ...) -> None: ...

class Worker(_message.Message):
    __slots__ = ["count", "cpu_seconds", "index", "load", "server"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    SERVER_FIELD_NUMBER: _ClassVar[int]
    count: int
    cpu_seconds: float
    index: int
    load: int
    server: str
    def __init__(self, server: _Optional[str] = ..., index: _Optional[int] = ..., count: _Optional[int] = ..., load: _Optional[int] = ..., cpu_seconds: _Optional[float] = ...) -> None: ...

class Encoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
