# Needs Kubernetes 1.30, the namespace, and the Secret `lockstep-keys`: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lockstep
resources:
  - front-door.yaml
  - prefill.yaml
  - decode.yaml
images:
  # Add `newName`, for the place where you pushed the image of deploy/Dockerfile.
  - name: lockstep
    newTag: 0.1.0
  - name: vllm/vllm-openai
    newTag: v0.32.0
configMapGenerator:
  - name: engines
    literals:
      - MODEL=Qwen/Qwen3-0.6B
