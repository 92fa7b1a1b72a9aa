# What the servers and the indexing Jobs share: the image, the config and the volumes.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - {name: batchserver, newName: batchserver, newTag: 0.3.0}  # set newName to where you pushed it
configMapGenerator:
  - name: batchserver-config
    files: [batchserver.yaml]
patches:
  - path: pod.yaml
    target: {kind: Deployment|Job}
