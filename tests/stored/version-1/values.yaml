formatVersion: 1
models:
  qwen-qwen3-32b:
    servedName: "Qwen/Qwen3-32B"
    image: "vllm/vllm-openai:v0.36.0"
    addWarmturn: true
    routing:
      - "--mechanism"
      - "kvcache-centric"
    workers:
      prefill:
        role: "prefill"
        replicas: 1
        gpus: 2
        diskCacheBytes: 1000000000000
        ports:
          http: 8000
        command:
          - "vllm"
          - "serve"
          - "Qwen/Qwen3-32B"
          - "--host"
          - "$(POD_IP)"
          - "--port"
          - "8000"
          - "--served-model-name"
          - "Qwen/Qwen3-32B"
          - "--tensor-parallel-size"
          - "2"
          - "--enable-prompt-tokens-details"
          - "--enable-auto-tool-choice"
          - "--tool-call-parser"
          - "hermes"
          - "--reasoning-parser"
          - "qwen3"
          - "--kv-transfer-config"
          - "{\"kv_connector\":\"MultiConnector\",\"kv_role\":\"kv_both\",\"kv_connector_extra_config\":{\"connectors\":[{\"kv_connector\":\"WarmturnConnector\",\"kv_role\":\"kv_both\",\"kv_connector_extra_config\":{\"host\":\"$(POD_IP)\",\"port\":8998,\"backend\":\"auto\"},\"kv_connector_module_path\":\"warmturn.vllm\",\"kv_load_failure_policy\":\"recompute\"},{\"kv_connector\":\"SimpleCPUOffloadConnector\",\"kv_role\":\"kv_both\",\"kv_connector_extra_config\":{\"kv_offload_backend\":\"disk\",\"disk_path\":\"/disk-cache/prefill\",\"disk_capacity_bytes\":500000000000}}]},\"kv_connector_module_path\":\"warmturn.vllm\",\"kv_load_failure_policy\":\"recompute\"}"
          - "--middleware"
          - "warmturn.fleet.launchers.path.warmturn_guard.KeyGuard"
        env:
          VLLM_HOST_IP: "$(POD_IP)"
          VLLM_API_KEY: "$(WARMTURN_WORKER_API_KEY)"
      decode:
        role: "decode"
        replicas: 3
        gpus: 1
        diskCacheBytes: 1000000000000
        ports:
          http: 8000
        command:
          - "vllm"
          - "serve"
          - "Qwen/Qwen3-32B"
          - "--host"
          - "$(POD_IP)"
          - "--port"
          - "8000"
          - "--served-model-name"
          - "Qwen/Qwen3-32B"
          - "--enable-prompt-tokens-details"
          - "--enable-auto-tool-choice"
          - "--tool-call-parser"
          - "hermes"
          - "--reasoning-parser"
          - "qwen3"
          - "--kv-transfer-config"
          - "{\"kv_connector\":\"MultiConnector\",\"kv_role\":\"kv_both\",\"kv_connector_extra_config\":{\"connectors\":[{\"kv_connector\":\"WarmturnConnector\",\"kv_role\":\"kv_both\",\"kv_connector_extra_config\":{\"host\":\"$(POD_IP)\",\"port\":8998,\"backend\":\"auto\"},\"kv_connector_module_path\":\"warmturn.vllm\",\"kv_load_failure_policy\":\"recompute\"},{\"kv_connector\":\"SimpleCPUOffloadConnector\",\"kv_role\":\"kv_both\",\"kv_connector_extra_config\":{\"kv_offload_backend\":\"disk\",\"disk_path\":\"/disk-cache/decode\",\"disk_capacity_bytes\":1000000000000}}]},\"kv_connector_module_path\":\"warmturn.vllm\",\"kv_load_failure_policy\":\"recompute\"}"
          - "--middleware"
          - "warmturn.fleet.launchers.path.warmturn_guard.KeyGuard"
        env:
          VLLM_HOST_IP: "$(POD_IP)"
          VLLM_API_KEY: "$(WARMTURN_WORKER_API_KEY)"
