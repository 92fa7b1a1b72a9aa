{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ quote $.Release.Name }}
  labels:
    {{- include "batchserver.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "batchserver.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson .trainers }}
      ports: [{port: grpc}]
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with .monitoring }}
    - from: {{ toJson . }}
      ports: [{port: status}]
    {{- end }}
{{- end }}
{{- end }}
