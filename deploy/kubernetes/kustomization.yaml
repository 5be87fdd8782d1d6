apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [collector.yaml, monitor.yaml, rules.yaml]

images:
  - name: gradvitals
    newName: registry.example.com/gradvitals # where you have pushed the image
    newTag: 0.1.0

secretGenerator:
  - name: gradvitals
    envs: [secret.env]

# For training pods, with envFrom. List each replica, and add the namespace if theirs is another.
configMapGenerator:
  - name: gradvitals-agent
    literals:
      - GRADVITALS_ENDPOINT=tcp://gradvitals-0.gradvitals:5557,tcp://gradvitals-1.gradvitals:5557

generatorOptions:
  disableNameSuffixHash: true
