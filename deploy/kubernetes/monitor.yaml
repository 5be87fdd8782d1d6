# The Service's name becomes the job label, which the rule for a dead collector looks for.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: gradvitals
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: gradvitals }
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: { name: gradvitals, key: read-credential }
