# Needs an adapter that serves the workers' gauge through the custom metrics API.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: inference
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: StatefulSet, name: inference }
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: trunkline_queue_depth }
        target: { type: AverageValue, averageValue: "2" }
  behavior:
    # A worker takes minutes to load, and the queue lasts until then.
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{ type: Pods, value: 2, periodSeconds: 300 }]
    # Busy workers can have empty queues too, and one that leaves takes its cache along.
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies: [{ type: Pods, value: 1, periodSeconds: 900 }]
