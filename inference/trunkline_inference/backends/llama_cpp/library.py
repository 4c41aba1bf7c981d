"""The part of llama.cpp's C API that we call, laid out as in the pinned xllamacpp build."""

import atexit
import functools
from collections import deque
from typing import Any, cast

import cffi

from trunkline_inference.backends.llama_cpp import prerequisites
from trunkline_runtime.errors import StartupError

Pointer = Any  # to one of llama.cpp's opaque objects

_DECLARATIONS = """
struct tensor_override { const char *pattern; void *buffer_type; };
struct model_params {
    void *devices;
    struct tensor_override *tensor_buft_overrides;
    int32_t n_gpu_layers, split_mode, load_mode, lazy_mode, main_gpu;
    float *tensor_split;
    void *progress_callback, *progress_callback_user_data, *kv_overrides;
    bool vocab_only, check_tensors, use_extra_bufts, no_host, no_alloc, load_mtp;
};
struct context_params {
    uint32_t n_ctx, n_batch, n_ubatch, n_seq_max, n_rs_seq, n_outputs_max, n_outputs_max_per_seq;
    int32_t n_threads, n_threads_batch;
    int32_t ctx_type, rope_scaling_type, pooling_type, attention_type, flash_attn_type;
    float rope_freq_base, rope_freq_scale, yarn_ext_factor, yarn_attn_factor, yarn_beta_fast, yarn_beta_slow;
    uint32_t yarn_orig_ctx;
    void *cb_eval, *cb_eval_user_data;
    int32_t type_k, type_v;
    size_t moe_cache_size;
    void *abort_callback, *abort_callback_data;
    bool embeddings, offload_kqv, no_perf, op_offload, swa_full, kv_unified;
    void *samplers;
    size_t n_samplers;
    void *ctx_other;
};
struct embedding { const float *data; size_t n_rows, n_embd; };
struct fit_extra { const char *path; struct model_params *weights; struct context_params *cache; bool same; };
struct mtmd_params {
    bool use_gpu;
    void *device;
    bool print_timings;
    int n_threads;
    const char *image_marker, *media_marker;
    int flash_attn_type;
    bool warmup;
    int image_min_tokens, image_max_tokens;
    void *cb_eval, *cb_eval_user_data;
    int32_t batch_max_tokens;
    void *progress_callback, *progress_callback_user_data;
};
struct mtmd_text { const char *text; size_t size; bool add_special, parse_special; };
struct gguf_init_params { bool no_alloc; void *ctx; };

void llama_backend_init(void);
void llama_log_set(void (*callback)(int level, const char *text, void *user_data), void *user_data);
size_t ggml_backend_dev_count(void);
void *ggml_backend_dev_get(size_t index);
int ggml_backend_dev_type(void *device);
void *ggml_backend_cpu_buffer_type(void);
void *ggml_backend_reg_by_name(const char *name);
const char *ggml_backend_dev_description(void *device);
void ggml_backend_dev_memory(void *device, size_t *free, size_t *total);

void *gguf_init_from_file(const char *path, struct gguf_init_params params);
void gguf_free(void *gguf);
int64_t gguf_find_key(void *gguf, const char *key);
int gguf_get_kv_type(void *gguf, int64_t key);
const char *gguf_get_val_str(void *gguf, int64_t key);
int64_t gguf_get_n_tensors(void *gguf);
const char *gguf_get_tensor_name(void *gguf, int64_t tensor);
int64_t gguf_remove_key(void *gguf, const char *key);
void gguf_set_arr_str(void *gguf, const char *key, const char **texts, size_t count);
void gguf_set_arr_data(void *gguf, const char *key, int type, const void *items, size_t count);

struct model_params llama_model_default_params(void);
void *llama_model_load_from_file(const char *path, struct model_params params);
void *llama_model_init_from_user(void *gguf, void *set_tensor, void *user_data, struct model_params params);
void llama_model_free(void *model);
int32_t llama_model_meta_val_str(void *model, const char *key, char *buffer, size_t size);
const char *llama_model_chat_template(void *model, const char *name);
int32_t llama_model_n_ctx_train(void *model);
int32_t llama_model_n_embd(void *model);
int32_t llama_model_n_embd_inp(void *model);
int32_t llama_model_n_embd_out(void *model);
uint64_t llama_model_n_params(void *model);
int32_t llama_model_n_swa(void *model);
bool llama_model_is_hybrid(void *model);
bool llama_model_is_recurrent(void *model);
bool llama_model_has_encoder(void *model);

void *llama_model_get_vocab(void *model);
int llama_vocab_type(void *vocab);
int32_t llama_vocab_n_tokens(void *vocab);
const char *llama_vocab_get_text(void *vocab, int32_t token);
int llama_vocab_get_attr(void *vocab, int32_t token);
bool llama_vocab_is_eog(void *vocab, int32_t token);
int32_t llama_vocab_bos(void *vocab);
int32_t llama_vocab_eos(void *vocab);
bool llama_vocab_get_add_bos(void *vocab);
int32_t llama_token_to_piece(void *vocab, int32_t token, char *buffer, int32_t size, int32_t lstrip,
                             bool special);
int32_t llama_tokenize(void *vocab, const char *text, int32_t size, int32_t *tokens, int32_t max_tokens,
                       bool add_special, bool parse_special);

struct context_params llama_context_default_params(void);
void *llama_init_from_model(void *model, struct context_params params);
void llama_free(void *context);
uint32_t llama_n_rs_seq(void *context);
void *llama_batch_ext_init(void *context);
void llama_batch_ext_free(void *batch);
void llama_batch_ext_clear(void *batch);
int32_t llama_batch_ext_add_token(void *batch, int32_t sequence, int32_t token);
int32_t llama_batch_ext_add_embd(void *batch, int32_t sequence, struct embedding row);
bool llama_batch_ext_set_pos(void *batch, int32_t row, const int32_t *position);
bool llama_batch_ext_set_embd_state(void *batch, int32_t row, struct embedding state);
bool llama_batch_ext_set_output_logits(void *batch, int32_t row, bool wanted);
bool llama_batch_ext_set_output_embd(void *batch, int32_t row, bool wanted);
int32_t llama_process(void *context, int type, void *batch);
void llama_set_causal_attn(void *context, bool is_causal);
void llama_synchronize(void *context);
float *llama_get_logits_ith(void *context, int32_t row);
float *llama_get_embeddings_seq(void *context, int32_t sequence);
// These four are exported only under their C++ names.
void _Z30llama_set_embeddings_layer_inpP13llama_contextjb(void *context, uint32_t layer, bool wanted);
float *_Z30llama_get_embeddings_layer_inpP13llama_contextj(void *context, uint32_t layer);
void _Z26llama_set_embeddings_nextnP13llama_contextbb(void *context, bool wanted, bool only_with_logits);
float *_Z30llama_get_embeddings_nextn_ithP13llama_contexti(void *context, int32_t row);

void *llama_get_memory(void *context);
void llama_memory_clear(void *memory, bool with_data);
bool llama_memory_seq_rm(void *memory, int32_t sequence, int32_t start, int32_t end);
void llama_memory_seq_cp(void *memory, int32_t source, int32_t target, int32_t start, int32_t end);
int32_t llama_memory_seq_pos_max(void *memory, int32_t sequence);
size_t llama_state_seq_get_size_ext(void *context, int32_t sequence, uint32_t flags);
size_t llama_state_seq_get_data_ext(void *context, void *state, size_t size, int32_t sequence,
                                    uint32_t flags);
size_t llama_state_seq_set_data_ext(void *context, const void *state, size_t size, int32_t sequence,
                                    uint32_t flags);

void _Z30common_log_set_verbosity_tholdi(int level);
size_t llama_max_devices(void);
size_t llama_max_tensor_buft_overrides(void);

void mtmd_helper_log_set(void (*callback)(int level, const char *text, void *user_data), void *user_data);
struct mtmd_params mtmd_context_params_default(void);
void *mtmd_init_from_file(const char *path, void *model, struct mtmd_params params);
void mtmd_free(void *projector);
bool mtmd_support_vision(void *projector);
bool mtmd_decode_use_non_causal(void *projector, void *chunk);
bool mtmd_decode_use_mrope(void *projector);
const char *mtmd_default_marker(void);
void *mtmd_bitmap_init(uint32_t width, uint32_t height, const void *pixels);
void mtmd_bitmap_free(void *bitmap);
int32_t mtmd_tokenize(void *projector, void *chunks, struct mtmd_text *text, void **bitmaps, size_t count);
void *mtmd_input_chunks_init(void);
void mtmd_input_chunks_free(void *chunks);
size_t mtmd_input_chunks_size(void *chunks);
void *mtmd_input_chunks_get(void *chunks, size_t index);
int mtmd_input_chunk_get_type(void *chunk);
size_t mtmd_input_chunk_get_n_tokens(void *chunk);
int32_t mtmd_input_chunk_get_n_pos(void *chunk);
const int32_t *mtmd_input_chunk_get_tokens_text(void *chunk, size_t *count);
void *mtmd_input_chunk_get_tokens_image(void *chunk);
void mtmd_helper_image_get_decoder_pos(void *image, int32_t start, void *positions);
int32_t mtmd_encode_chunk(void *projector, void *chunk);
float *mtmd_get_output_embd(void *projector);
"""
# `common_fit_params`, which is exported only under its C++ name.
_FIT_PARAMS = (
    "_Z17common_fit_paramsPKcP18llama_model_paramsP20llama_context_paramsPfP32llama_model_tensor_buft_override"
    "PmjPK22common_fit_extra_model14ggml_log_level"
)
_FIT_DECLARATION = f"""
int {_FIT_PARAMS}(const char *path, struct model_params *weights, struct context_params *cache, float *shares,
    struct tensor_override *overrides, size_t *margins, uint32_t least_context, struct fit_extra *extra,
    int log_level);
"""

# Defaults from the start to the end of each struct: a field that moved shows up as a wrong one.
_MODEL_DEFAULTS = {
    "n_gpu_layers": -1,
    "split_mode": 1,
    "load_mode": -1,
    "vocab_only": False,
    "use_extra_bufts": True,
    "no_alloc": False,
}
_CONTEXT_DEFAULTS = {
    "n_ctx": 512,
    "n_batch": 2048,
    "n_ubatch": 512,
    "n_outputs_max_per_seq": 1,
    "n_threads_batch": 4,
    "flash_attn_type": -1,
    "rope_freq_base": 0,
    "type_v": 1,
    "embeddings": False,
    "offload_kqv": True,
    "swa_full": True,
    "kv_unified": False,
}
_PROJECTOR_DEFAULTS = {
    "print_timings": True,
    "n_threads": 4,
    "image_max_tokens": -1,
    "batch_max_tokens": 1024,
}
LOG_LEVEL_ERROR = 4
_LOG_NOTHING = -1


class Library:
    """The loaded library, with its functions in `c`. Its log is dropped, but `failure` keeps the errors."""

    def __init__(self) -> None:
        if obstacles := prerequisites.missing():
            raise StartupError(" ".join(obstacles))
        ffi = cast(Any, cffi.FFI())
        ffi.cdef(_DECLARATIONS + _FIT_DECLARATION)
        self.ffi = ffi
        self.c = ffi.dlopen(str(prerequisites.library_path()))
        _check_defaults(self.c.llama_model_default_params(), _MODEL_DEFAULTS)
        _check_defaults(self.c.llama_context_default_params(), _CONTEXT_DEFAULTS)
        _check_defaults(self.c.mtmd_context_params_default(), _PROJECTOR_DEFAULTS)
        self._errors: deque[bytes] = deque(maxlen=16)
        self._log_callback = self.ffi.callback("void(int, const char *, void *)", self._log)
        for set_log in (self.c.llama_log_set, self.c.mtmd_helper_log_set):
            set_log(self._log_callback, self.ffi.NULL)
            # Its destructors may log when Python has gone.
            atexit.register(set_log, self.ffi.NULL, self.ffi.NULL)
        self.c._Z30common_log_set_verbosity_tholdi(_LOG_NOTHING)  # the fitter has a log of its own
        self.c.llama_backend_init()
        self._errors.clear()  # a CUDA build that is kept from the GPUs says so

    @property
    def fit_params(self) -> Any:
        return getattr(self.c, _FIT_PARAMS)

    def _log(self, level: int, text: Pointer, _user_data: Pointer) -> None:
        if level == LOG_LEVEL_ERROR:
            self._errors.append(self.ffi.string(text))

    def failure(self) -> str:
        """Why the last call failed. The first error is the cause; the rest only pass it upwards."""
        line = self._errors[0].decode(errors="replace") if self._errors else "llama.cpp gave no reason"
        self._errors.clear()
        function, _, cause = line.partition(": ")
        return " ".join((cause or function).split()).rstrip(".")

    def text(self, pointer: Pointer) -> str:
        return str(self.ffi.string(pointer).decode(errors="replace")) if pointer else ""


def _check_defaults(params: Any, expected: dict[str, Any]) -> None:
    for field, value in expected.items():
        if getattr(params, field) != value:
            raise StartupError(
                f"The installed xllamacpp is not the build that Trunkline pins: its `{field}` has another "
                "place or default. Reinstall Trunkline's dependencies."
            )


@functools.cache
def library() -> Library:
    """The process's only `Library`, since llama.cpp's log callback is global."""
    return Library()
