# A shared coordinator has none: a budget for a single pod either allows everything or blocks its node's drain for ever.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "shardline.metadata" (list . "-worker" "worker") | nindent 2 }}
spec:
  maxUnavailable: 1
  # Once one pod of a gang is gone its partners are not ready, and evicting them costs nothing more.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "shardline.selector" (list . "worker") | nindent 6 }}
