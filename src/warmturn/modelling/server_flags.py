"""Each engine's flags that a simulation follows, or knows to be harmless. It refuses every other."""

from dataclasses import dataclass

from warmturn.fleet import engine_flags


@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    # For each field of `ServerArguments`, its spellings. The first is the one that we launch with.
    followed: dict[str, tuple[str, ...]]
    # Flags that pass with these values, which are what is simulated anyway.
    default_values: dict[str, tuple[str, ...]]
    # Switches that turn on what is simulated anyway.
    default_switches: frozenset[str]
    # No figure depends on these, whether they are on or off.
    harmless: frozenset[str]

    def field_of(self, flag: str) -> str | None:
        return next((field for field, spellings in self.followed.items() if flag in spellings), None)


def _flags(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _of_size_one(names: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(names.split(), ("1",))


_LOAD_FORMATS = ("auto", "safetensors", "pt", "dummy", "fastsafetensors", "runai_streamer", "sharded_state")
_HARMLESS_ON_BOTH = _flags("""
    --api-key --ssl-keyfile --ssl-certfile --ssl-ca-certs --enable-ssl-refresh --served-model-name --download-dir
    --revision --trust-remote-code --tokenizer-mode --chat-template --trust-request-chat-template
    --default-chat-template-kwargs --tool-call-parser --reasoning-parser --tool-server --log-level
    --otlp-traces-endpoint --enable-mfu-metrics --allowed-media-domains
""")

BUILTIN = ServerFlags(
    followed={
        "max_step_tokens": ("--max-step-tokens",),
        "max_running_requests": ("--max-running-requests",),
        "max_cache_tokens": ("--max-cache-tokens",),
        "cache_bytes_per_rank": ("--kv-cache-bytes",),
        "host_cache_bytes": ("--host-cache-bytes",),
        "prefill_order": ("--prefill-order",),
        "dtype": ("--dtype",),
    },
    default_values={},
    default_switches=frozenset(),
    harmless=_flags("-v --verbose --api-key --served-model-name --random-weights --kv-port --bootstrap-port"),
)

VLLM = ServerFlags(
    followed={
        "max_step_tokens": ("--max-num-batched-tokens",),
        "max_running_requests": ("--max-num-seqs",),
        "context_tokens": ("--max-model-len",),
        "cache_bytes_per_rank": ("--kv-cache-memory-bytes",),
        "memory_share": ("--gpu-memory-utilization", "--device-memory-utilization"),
        "dtype": ("--dtype",),
        "quantization": ("--quantization", "-q"),
        "kv_cache_dtype": ("--kv-cache-dtype",),
        "tp_size": ("--tensor-parallel-size", "-tp"),
        "data_parallelism": engine_flags.VLLM_DP_SIZE,
        "has_expert_parallel": ("--enable-expert-parallel", "-ep", "--no-enable-expert-parallel"),
        "speculation": ("--speculative-config", "-sc"),
        "draft_method": ("--spec-method", "--speculative-config.method", "-sc.method"),
        "draft_tokens": ("--spec-tokens", "--speculative-config.num-speculative-tokens", "-sc.num-speculative-tokens"),
        "is_eager": ("--enforce-eager", "--no-enforce-eager"),
    },
    default_values={"--block-size": ("16",), "--scheduling-policy": ("fcfs",), "--load-format": _LOAD_FORMATS}
    | _of_size_one("""
        --pipeline-parallel-size -pp --decode-context-parallel-size -dcp
        --prefill-context-parallel-size -pcp --nnodes --stream-interval
    """),
    default_switches=_flags("""
        --enable-prefix-caching --enable-chunked-prefill --no-enable-lora --async-scheduling
    """),
    harmless=_HARMLESS_ON_BOTH
    | _flags("""
        --seed --hf-token --tokenizer --tokenizer-revision --code-revision --ignore-patterns --use-tqdm-on-load
        --safetensors-load-strategy --max-parallel-loading-workers --max-logprobs --allowed-local-media-path
        --enable-auto-tool-choice --tool-parser-plugin --reasoning-parser-plugin --exclude-tools-when-tool-choice-none
        --chat-template-content-format --response-role --return-tokens-as-token-ids --enable-prompt-tokens-details
        --enable-force-include-usage --enable-per-request-metrics --enable-server-load-tracking
        --enable-request-id-headers --enable-tokenizer-info-endpoint --sse-keep-alive-interval --root-path
        --allow-credentials --allowed-origins --allowed-methods --allowed-headers --ssl-cert-reqs --ssl-ciphers
        --disable-fastapi-docs --enable-offline-docs --uvicorn-log-level --disable-uvicorn-access-log
        --disable-access-log-for-endpoints --enable-log-requests --disable-log-requests --enable-log-outputs
        --enable-log-deltas --max-log-len --log-error-stack --logging-config --disable-log-stats --kv-cache-metrics
        --kv-cache-metrics-sample --custom-histogram-buckets --show-hidden-metrics-for-version --shutdown-timeout
        --distributed-timeout-seconds --fail-on-environ-validation --generation-config --spec-model
        --speculative-config.model -sc.model
    """),
)

SGLANG = ServerFlags(
    followed={
        "max_step_tokens": ("--chunked-prefill-size",),
        "max_running_requests": ("--max-running-requests",),
        "context_tokens": ("--context-length",),
        "max_cache_tokens": ("--max-total-tokens",),
        "memory_share": ("--mem-fraction-static",),
        "dtype": ("--dtype",),
        "quantization": ("--quantization",),
        "kv_cache_dtype": ("--kv-cache-dtype",),
        "tp_size": ("--tp-size", "--tensor-parallel-size", "--tp"),
        "data_parallelism": (
            *engine_flags.SGLANG_DP_SIZE,
            *engine_flags.SGLANG_ATTENTION_DP_SIZE,
            engine_flags.SGLANG_DP_ATTENTION,
        ),
        "ep_size": ("--ep-size", "--expert-parallel-size", "--ep"),
        "draft_method": ("--speculative-algorithm", "--speculative-algo"),
        "draft_tokens": ("--speculative-num-steps",),
        "verified_tokens": ("--speculative-num-draft-tokens",),
        "has_mixed_chunks": ("--enable-mixed-chunk",),
        "has_decode_cache": ("--disaggregation-decode-enable-radix-cache",),
    },
    default_values={"--schedule-policy": ("fcfs",), "--radix-eviction-policy": ("lru",), "--load-format": _LOAD_FORMATS}
    | _of_size_one("""
        --pp-size --pipeline-parallel-size --dcp-size --decode-context-parallel-size --nnodes --stream-interval
        --speculative-eagle-topk
    """),
    default_switches=frozenset(),
    harmless=_HARMLESS_ON_BOTH
    | _flags("""
        --random-seed --admin-api-key --ssl-keyfile-password --tokenizer-path --hf-chat-template-name
        --completion-template --weight-version --file-storage-path --fastapi-root-path --enable-cache-report
        --stream-response-default-include-usage --skip-server-warmup --watchdog-timeout --soft-watchdog-timeout
        --dist-timeout --nccl-port --log-level-http --log-requests --log-requests-level --log-requests-format
        --log-requests-target --uvicorn-access-log-exclude-prefixes --decode-log-interval --crash-dump-folder
        --enable-metrics --enable-metrics-for-all-schedulers --extra-metric-labels --bucket-time-to-first-token
        --bucket-inter-token-latency --bucket-e2e-request-latency --enable-request-time-stats-logging
        --export-metrics-to-file --export-metrics-to-file-dir --otlp-service-name --weight-loader-disable-mmap
        --sampling-defaults --speculative-draft-model-path
    """),
)

FLAGS_OF = {"builtin": BUILTIN, "timed": BUILTIN, "vllm": VLLM, "sglang": SGLANG}

# To say why a flag is refused, by how it starts.
UNMODELLED = {
    "pipeline parallelism": ("--pipeline-parallel", "--pp-size", "-pp"),
    "context parallelism": ("--decode-context-parallel", "--prefill-context-parallel", "-dcp", "-pcp", "--dcp"),
    "serving without a prefix cache": ("--no-enable-prefix-caching", "--disable-radix-cache"),
    "a host tier other than that of --host-cache-bytes": ("--kv-offloading", "--hicache", "--enable-hi"),
}

# Variables of an --engine-command, beside those that hold a secret.
HARMLESS_VARIABLES = r"""
    HF_\w+ | HUGGING_?FACE_\w+ | TRANSFORMERS_(CACHE|OFFLINE) | (?i:(https?|all|no)_proxy) | XDG_\w+ | LC_\w+ | OTEL_\w+
    | PATH | HOME | USER | LANG | TZ | TMPDIR | VIRTUAL_ENV | PYTHON(PATH|UNBUFFERED|HASHSEED) | LD_LIBRARY_PATH
    | CUDA_HOME | SSL_CERT_(FILE|DIR) | REQUESTS_CA_BUNDLE | DO_NOT_TRACK | NCCL_DEBUG | TRITON_CACHE_DIR
    | VLLM_(LOGGING_\w+|CONFIGURE_LOGGING|NO_USAGE_STATS|DO_NOT_TRACK|CACHE_ROOT|CONFIG_ROOT|HOST_IP)
    | VLLM_SERVER_DEV_MODE | CUDA_DEVICE_ORDER | (GLOO|NCCL)_SOCKET_IFNAME
    | SGLANG_(LOGGING_CONFIG_PATH|HOST_IP|CACHE_DIR) | (VLLM|SGLANG)_USE_MODELSCOPE
"""
