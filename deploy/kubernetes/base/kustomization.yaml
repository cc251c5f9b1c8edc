# One pod with two GPUs. The other folders build on it.
resources: [server.yaml, service.yaml]
configMapGenerator:
  - name: yoke
    files: [yoke.conf]
# Set newName to where you pushed the image.
images:
  - name: yoke
    newTag: 0.1.0
