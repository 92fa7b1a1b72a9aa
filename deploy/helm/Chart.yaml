apiVersion: v2
name: batchserver
description: Serves training batches from CPU nodes.
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.27.0-0"
