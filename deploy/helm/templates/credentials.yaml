{{- if not .Values.credentials.secret }}
{{- $name := include "batchserver.credentialsSecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "batchserver.labels" . | nindent 4 }}
  annotations:
    # Trainers that are running can then go on after the release is uninstalled and installed again.
    helm.sh/resource-policy: keep
type: Opaque
{{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
data: {{ toJson . }}
{{- else }}
{{- /* The authority's key is not stored, so no other certificate can be signed with it. */}}
{{- $authority := genCA "batchserver authority" 3650 }}
{{- $server := genSignedCert "batchserver" nil (list "batchserver") 3650 $authority }}
data:
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $server.Cert }}
  tls.key: {{ b64enc $server.Key }}
  token: {{ randAlphaNum 48 | b64enc }}
{{- end }}
{{- end }}
