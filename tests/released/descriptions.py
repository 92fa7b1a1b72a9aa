"""What a server tells its clients about a dataset, asked over the wire."""

import json

import grpc

from batchproto import batch_pb2, rpc


def describe(address, case):
    options = case.options()
    request = batch_pb2.DescribeRequest(
        dataset=case.name,
        batch_size=options["batch_size"],
        world_size=options["world_size"],
        shuffle=options.get("shuffle"),
    )
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        answer = channel.unary_unary(rpc.DESCRIBE)(request.SerializeToString(), wait_for_ready=True)
    description = batch_pb2.Description.FromString(answer)
    order = description.order
    return {
        "signature": description.signature,
        "identity": json.loads(description.identity_json),
        "settings": json.loads(description.settings_json),
        "sources": [[s.name, s.fingerprint, s.length, s.weight] for s in description.sources],
        "order_name": description.order_name,
        "order": [order.shuffle, order.batch_size, order.world_size],
        "length": description.length,
        "unit": description.unit,
        "evaluation": description.evaluation,
        "drop_last": description.drop_last,
        "pad": description.pad,
    }
