apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: batchserver}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: batchserver}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {batchserver-client: "true"}
      ports:
        - {port: grpc}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: status}
