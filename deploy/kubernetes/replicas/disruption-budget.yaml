apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: yoke
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: yoke
      app.kubernetes.io/component: server
