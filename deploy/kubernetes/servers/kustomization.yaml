apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
  - network-policy.yaml
components:
  - ../config
  # - ../components/tls
  # - ../components/network-autoscaling
configMapGenerator:
  - name: batchserver-snapshot
    literals:
      - SNAPSHOT=FINGERPRINT  # put here what the Job batchserver-join printed
secretGenerator:
  - name: batchserver-token
    files: [token]  # openssl rand -hex 32 > token
    options: {disableNameSuffixHash: true}  # trainers mount it by name
