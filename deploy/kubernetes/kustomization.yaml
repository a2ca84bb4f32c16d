# These manifests need Kubernetes 1.30 or later. Create the namespace and the Secret `lockstep-keys`
# first, as docs/deploy.md describes.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lockstep
resources:
  - front-door.yaml
  - front-door-config.yaml
  - valkey.yaml
  - prefill.yaml
  - decode.yaml
  - network-policies.yaml
images:
  # Build deploy/Dockerfile and push the image, then add `newName` with the name that you pushed.
  - name: lockstep
    newTag: 0.2.0
  - name: vllm/vllm-openai
    newTag: v0.32.0
  - name: valkey/valkey
    newTag: "9.1"
configMapGenerator:
  - name: engines
    literals:
      # For a mixture-of-experts model, also remove --independent from decode.yaml.
      - MODEL=Qwen/Qwen3-0.6B
  - name: reloader
    files:
      - reloader.py
