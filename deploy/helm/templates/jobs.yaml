{{- /*
Helm runs these Jobs one after another before it changes the servers, so a wrong config or damaged data fails
the command and leaves the servers as they are. The Jobs stay for a day, for their logs.
*/}}
{{- $index := .Values.index }}
{{- $prepare := .Values.prepare }}
{{- $tag := include "batchserver.tag" . }}
{{- $jobs := list }}
{{- /* Without a scan beforehand, each of several pods that prepare would scan the whole source. */}}
{{- if or (gt (int $index.parts) 1) (and $prepare.enabled (gt (int $prepare.parts) 1)) }}
{{- $jobs = append $jobs (dict "component" "scan" "command" "index" "settings" $index "parts" $index.parts) }}
{{- end }}
{{- if $prepare.enabled }}
{{- $jobs = append $jobs (dict "component" "prepare" "command" "prepare" "settings" $prepare "parts" $prepare.parts "image" $prepare.image "options" (list (print "--device=" $prepare.device))) }}
{{- end }}
{{- $jobs = append $jobs (dict "component" "index" "command" "index" "settings" $index "options" (list $tag)) }}
{{- /* Indexing opens no pipeline. This Job builds a batch of each dataset, with a server's resources. */}}
{{- $jobs = append $jobs (dict "component" "check" "command" "check" "settings" .Values.servers "options" (list $tag "--batch-size=2")) }}

{{- range $position, $job := $jobs }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $.Release.Name }}-{{ .component }}
  labels:
    {{- include "batchserver.labels" $ | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: {{ add1 $position | quote }}
    helm.sh/hook-delete-policy: before-hook-creation
    helm.sh/hook-output-log-policy: hook-failed
spec:
  {{- with .parts }}
  completionMode: Indexed
  completions: {{ int . }}
  parallelism: {{ int . }}
  {{- end }}
  ttlSecondsAfterFinished: 86400
  # A killed pod is replaced, and its finished work is kept. An error that the command reports would only recur.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob
        onExitCodes: {operator: In, values: [1, 2]}
  template:
    {{- include "batchserver.pod" (dict "root" $ "component" .component "settings" .settings "image" (.image | default $.Values.image)) | nindent 4 }}
          args:
            - {{ .command }}
            {{- with .parts }}
            - --part=$(JOB_COMPLETION_INDEX)/{{ int . }}
            {{- end }}
            {{- range .options }}
            - {{ include "batchserver.literal" . }}
            {{- end }}
            {{- include "batchserver.configArguments" $ | nindent 12 }}
            - server.host=127.0.0.1
            - server.workers=auto
            - server.log_format=text
      restartPolicy: Never
{{- end }}
