"""The documented names, flags, messages and routes, as data that can be recorded and compared."""

import importlib
import inspect
import re
import typing
import urllib.request

import grpc
from google.protobuf import descriptor_pb2
from grpc_reflection.v1alpha import reflection_pb2
from pydantic_core import PydanticUndefined, to_jsonable_python

from batchproto import batch_pb2
from batchserver.config import schema
from batchserver.core.settings import Settings, import_object
from batchserver.pipelines import PIPELINE_TYPES
from batchserver.pipelines.recipe import ENTRY_TYPES, STEP_TYPES
from batchserver.sources import SOURCE_TYPES
from released.cases import CASES
from released.commands import outputs_of

_LOADER = (
    "__init__ __iter__ __len__ __enter__ __exit__ num_batches num_samples batch_size epoch set_epoch sampler "
    "batch_sampler state_dict load_state_dict load_consumed_samples skip stats close"
)
_PIPELINE = (
    "revision needs accept bucket prepare sample collate open length identity arrays_as_tensors "
    "bucket_tokens compared_by batch_bytes sheet_pictures"
)
# The members that the manual documents. Users never construct a class that has no `__init__` here.
_MEMBERS = {
    "batchclient.BatchInfo": "step seed epoch offset size num_real names positions is_real substitutions",
    "batchclient.CursorMismatch": "",
    "batchclient.LoaderError": "",
    "batchclient.LoaderTimeout": "",
    "batchclient.RemoteLoader": _LOADER,
    "batchclient.Substitution": "name replacement reason",
    "batchclient.Tls": "__init__",
    "batchserver.AttrDict": "to",
    "batchserver.BadRecord": "",
    "batchserver.BatchScope": "seed epoch offset size draws",
    "batchserver.BatchServerError": "",
    "batchserver.Clip": (
        "open of still width height frames duration rate times start_time cut randomly_cut fills starts "
        "at_times_of resized resized_shorter cropped centre_cropped randomly_cropped flipped pixels pictures"
    ),
    "batchserver.Constant": "__init__",
    "batchserver.ImagePipeline": f"{_PIPELINE} picture",
    "batchserver.LocalLoader": _LOADER,
    "batchserver.Needs": "__init__",
    "batchserver.Packing": "tokens patch_size frames_per_token mix_shapes",
    "batchserver.Picture": (
        "width height of resized resized_shorter cropped centre_cropped randomly_cropped adm_cropped flipped "
        "pixels"
    ),
    "batchserver.Pipeline": _PIPELINE,
    "batchserver.Pixels": "__init__",
    "batchserver.ReadError": "",
    "batchserver.Record": "__init__ name fields metadata first open has",
    "batchserver.Step": "apply apply_to_floats is_random revision",
    "batchserver.Visit": "seed epoch position name metadata draws record_draws",
}
COMMANDS = ("serve", "check", "index", "preview", "replay", "bench", "plan", "init", "warm")
ROUTES = ("/", "/metrics", "/livez", "/readyz")


def python_surface():
    return {name: _class_surface(_find(name), members.split()) for name, members in _MEMBERS.items()}


def _find(name):
    package, _, attribute = name.partition(".")
    return getattr(importlib.import_module(package), attribute)


def _class_surface(kind, members):
    fields = {name for base in kind.__mro__ for name in inspect.get_annotations(base)}
    present = [name for name in members if hasattr(kind, name) or name in fields]
    bases = [base.__name__ for base in kind.__mro__[1:] if _is_public(base)]
    return {"bases": bases, "members": {name: _parameters(kind, name) for name in present}}


def _is_public(base):
    is_ours = any(base is _find(name) for name in _MEMBERS)
    return is_ours or base.__module__ == "builtins" or base.__name__ == "IterableDataset"


def _parameters(kind, name):
    """Each parameter of a method as `[name, kind, default]`. None for any other member."""
    member = getattr(kind, name, None)
    if not inspect.isroutine(member):
        return None
    return [
        [parameter.name, parameter.kind.name, _default_text(parameter)]
        for parameter in inspect.signature(member).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _default_text(parameter):
    return None if parameter.default is parameter.empty else repr(parameter.default)


def config_defaults():
    """For each part of a config, every key with its default. A required key has none."""
    return {
        part: {
            field.alias or name: [] if field.is_required() else [_as_json(field.get_default())]
            for name, field in kind.model_fields.items()
        }
        for part, kind in config_classes().items()
    }


def config_classes():
    """The class behind each part of a config, such as "source folder" or "step resize"."""
    tables = {"source": SOURCE_TYPES, "pipeline": PIPELINE_TYPES, "entry": ENTRY_TYPES, "step": STEP_TYPES}
    classes = {
        f"{kind} {name}": import_object(table[name]) for kind, table in tables.items() for name in table
    }
    classes |= {"server": schema.ServerSettings, "dataset": schema.DatasetSettings}
    for part, kind in list(classes.items()):
        for name, field in kind.model_fields.items():
            for nested in _settings_classes_in(field.annotation):
                classes.setdefault(f"{part} {name}", nested)
    return classes


def _settings_classes_in(annotation):
    if not typing.get_args(annotation):
        is_settings = isinstance(annotation, type) and issubclass(annotation, Settings)
        return [annotation] if is_settings else []
    return [kind for argument in typing.get_args(annotation) for kind in _settings_classes_in(argument)]


def _as_json(default):
    """A nested section has its own entry, and a computed default, such as a folder, is not compared."""
    if isinstance(default, Settings) or default is PydanticUndefined:
        return None
    return to_jsonable_python(default)


def stats_keys(server):
    with CASES["text_image"].remote_loader(server.address) as loader:
        next(iter(loader))
        stats = loader.stats()
    return [*stats, *(f"servers.{key}" for key in stats["servers"][server.address])]


def flags(tree, folder):
    helps = outputs_of(tree, [[command, "--help"] for command in COMMANDS], folder)
    # An option's own line starts with it. Elsewhere it may only be mentioned.
    option = re.compile(r"^  (?:-\w, )?(--[\w-]+)", re.MULTILINE)
    return {command: sorted(option.findall(text)) for command, text in zip(COMMANDS, helps, strict=True)}


def wire_surface():
    """A line for each RPC, field and enum value of batch.proto."""
    file = descriptor_pb2.FileDescriptorProto.FromString(batch_pb2.DESCRIPTOR.serialized_pb)
    lines = list(_type_lines(file.package, file.message_type, file.enum_type))
    for service in file.service:
        for method in service.method:
            answer = f"stream {method.output_type}" if method.server_streaming else method.output_type
            lines.append(f"rpc {file.package}.{service.name}/{method.name}({method.input_type}) {answer}")
    return lines


def _type_lines(scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield f"{scope}.{enum.name}.{value.name} = {value.number}"
    for message in messages:
        name = f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name or field.Type.Name(field.type)
            yield f"{field.Label.Name(field.label)} {kind} {name}.{field.name} = {field.number}"
        yield from _type_lines(name, message.nested_type, message.enum_type)


def served_surface(server):
    """What a running server answers to: gRPC services, routes with their content types, and metrics."""
    answers = {route: _get(server.status_url + route) for route in ROUTES}
    _, metrics = answers["/metrics"]
    return {
        "services": _services(server.address),
        "routes": [f"{route} {content_type}" for route, (content_type, _) in answers.items()],
        "metrics": sorted({_series(line) for line in metrics.splitlines() if not line.startswith("#")}),
    }


def _get(url):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url) as answer:
        return answer.headers.get_content_type(), answer.read().decode()


def _series(line):
    """The name of a metric and the names of its labels."""
    name = re.match(r"\w+", line)[0]
    labels = sorted(re.findall(r'(\w+)="', line))
    return " ".join([name, *labels])


def _services(address):
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.stream_stream("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
        [answer] = call(iter([request.SerializeToString()]), wait_for_ready=True)
    listing = reflection_pb2.ServerReflectionResponse.FromString(answer).list_services_response
    return sorted(service.name for service in listing.service)
