apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
images:
  - {name: batchserver, newName: batchserver, newTag: 0.3.0}  # for GPUs, an image of your own
