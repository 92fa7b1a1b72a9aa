# Mutual TLS, from a Secret named batchserver-tls with tls.crt, tls.key and ca.crt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: batchserver}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: server.tls.cert=/tls/tls.crt}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: server.tls.key=/tls/tls.key}
      # Without this line, clients need no certificate.
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: server.tls.client_ca=/tls/ca.crt}
  - path: deployment.yaml
