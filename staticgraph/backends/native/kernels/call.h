/* call.h: a call from Python, from its NumPy arrays to new ones. In a small step, any of this would show in Python. */
#include "call_contract.h"
#include "pool.h"
#include "sizes.h"

#define SG_DENSE_AND_ALIGNED 0x101 /* Among NumPy's flags. */
#define SG_WRITABLE 0x400
#define SG_EQUAL 2 /* Py_EQ. */
#define SG_FAST_CALL 0x80 /* METH_FASTCALL. */

/* What follows the header of an ndarray, in every release of NumPy. */
typedef struct {
    char *data;
    int axes;
    const sg_int *shape, *strides;
    void *base, *dtype;
    int flags;
} sg_array;

static sg_api sg_host;

SG_INLINE sg_array *sg_array_of(void *object) { return (sg_array *)((char *)object + sg_host.header_bytes); }
SG_INLINE int sg_is_array(void *object) { return ((void **)sg_array_of(object))[-1] == sg_host.array_type; }
SG_INLINE sg_int sg_to_line(void *array) { return -(sg_uint)sg_array_of(array)->data % SG_LINE_BYTES; }

static sg_int sg_bytes_of(const sg_passed *passed) {
    sg_int bytes = passed->item_bytes;
    for (sg_int axis = 0; axis < passed->axes; axis++) bytes *= passed->shape[axis];
    return bytes;
}

SG_INLINE char *sg_own_place(const sg_passed *passed) { return passed->buffer + passed->offset * passed->item_bytes; }
SG_INLINE int sg_is_lent(const sg_passed *passed) { return passed->users[0] >= 0; }

SG_LOCAL void sg_point(const sg_call *call, const sg_passed *passed, const char *address) {
    for (const sg_int *user = passed->users; user[0] >= 0; user += 2)
        ((sg_word *)call->image)[user[0]].pointer = address + user[1];
}

/* Returns the end of what it wrote. */
SG_LOCAL char *sg_copy_dense(char *to, const char *from, const sg_array *array, int axis, sg_int bytes) {
    const sg_int count = array->shape[axis], stride = array->strides[axis];
    if (axis + 1 < array->axes) {
        for (sg_int i = 0; i < count; i++) to = sg_copy_dense(to, from + i * stride, array, axis + 1, bytes);
        return to;
    }
    if (stride == bytes) sg_memcpy(to, from, count * bytes);
    else if (bytes == 4) for (sg_int i = 0; i < count; i++) sg_memcpy(to + i * 4, from + i * stride, 4);
    else if (bytes == 1) for (sg_int i = 0; i < count; i++) to[i] = from[i * stride];
    else for (sg_int i = 0; i < count; i++) sg_memcpy(to + i * bytes, from + i * stride, bytes);
    return to + count * bytes;
}

/* Without `copies` the call goes on after a pause, and the arena has what it needs. */
static void sg_take_input(const sg_call *call, const sg_passed *input, const sg_array *array, int copies) {
    const int is_dense = (array->flags & SG_DENSE_AND_ALIGNED) == SG_DENSE_AND_ALIGNED;
    char *const own = sg_own_place(input);
    sg_point(call, input, is_dense ? array->data : own);
    if (!copies || (is_dense && sg_is_lent(input))) return;
    if (is_dense || !array->axes) sg_memcpy(own, array->data, sg_bytes_of(input));
    else sg_copy_dense(own, array->data, array, 0, input->item_bytes);
}

SG_LOCAL void *sg_new_array(void *dtype, sg_int axes, const sg_int *shape, char *data) {
    sg_host.hold(dtype);
    return sg_host.new_array(sg_host.array_type, dtype, (int)axes, shape, 0, data, data ? SG_WRITABLE : 0, 0);
}

/* One that kernels write starts on a cache line. It lies in the bytes of `offered`, if that is an array with room. */
static void *sg_new_result(const sg_call *call, const sg_passed *result, void *offered) {
    if (!sg_is_lent(result)) return sg_new_array(result->dtype, result->axes, result->shape, 0);
    const sg_int bytes = sg_bytes_of(result), padded = bytes + SG_LINE_BYTES;
    const int fits = offered && sg_is_array(offered) && sg_to_line(offered) + bytes <= sg_array_of(offered)->shape[0];
    void *const base = fits ? offered : sg_new_array(sg_host.byte_dtype, 1, &padded, 0);
    if (!base) return 0;
    if (fits) sg_host.hold(base);
    char *const start = sg_array_of(base)->data + sg_to_line(base);
    void *const array = sg_new_array(result->dtype, result->axes, result->shape, start);
    if (array) sg_array_of(array)->base = base;
    else sg_host.drop(base);
    sg_point(call, result, start);
    return array;
}

/* Runs kernels on a tuple of `arguments`, and appends to a list of `results`. Without either it uses the arena. */
SG_LOCAL sg_int sg_execute(const sg_call *call, void *arguments, const sg_int *used, void *results, void *offered,
                           sg_int first, sg_int end, int keeps_gil) {
    const sg_passed *const result = call->passed + call->inputs;
    for (sg_int i = 0; i < call->results; i++) { /* Before any update, since there may be no room for them. */
        sg_point(call, result + i, sg_own_place(result + i));
        if (!results) continue;
        void *const array = sg_new_result(call, result + i, offered ? sg_host.item(offered, i) : 0);
        const int failed = !array || sg_host.append(results, array);
        sg_host.drop(array);
        if (failed) return sg_host.clear_error(), SG_NO_MEMORY;
    }
    for (sg_int i = 0; i < call->inputs; i++) {
        const sg_passed *const input = call->passed + i;
        if (arguments) sg_take_input(call, input, sg_array_of(sg_host.item(arguments, used ? used[i] : i)), first == call->setup);
        else sg_point(call, input, sg_own_place(input));
    }
    void *const thread = keeps_gil ? 0 : sg_host.release_gil();
    const sg_int failed = sg_run((const sg_kernel *)call->image + first, (const sg_kernel *)call->image + end);
    if (!keeps_gil) sg_host.take_gil(thread);
    for (sg_int i = 0; results && !failed && i < call->results; i++)
        if (!sg_is_lent(result + i))
            sg_memcpy(sg_array_of(sg_host.list_item(results, i))->data, sg_own_place(result + i), sg_bytes_of(result + i));
    return failed;
}

/* Whether the arguments fit the signature and pass the guards. If so, the image is filled for their sizes. */
SG_LOCAL int sg_admit(const sg_gate *gate, void *arguments) {
    if (sg_host.length(arguments) != gate->arguments) return 0;
    sg_i64 *const sizes = gate->sizes + gate->names;
    for (sg_int name = 0; name < gate->names; name++) sizes[name] = -1;
    const sg_int *wanted = gate->signature;
    int is_new = 0;
    for (sg_int i = 0; i < gate->arguments; i++) {
        void *const argument = sg_host.item(arguments, i), *const dtype = (void *)*wanted++;
        const sg_array *const array = sg_array_of(argument);
        if (!sg_is_array(argument) || array->axes != *wanted++) return 0;
        if (array->dtype != dtype && sg_host.compare(array->dtype, dtype, SG_EQUAL) != 1) return sg_host.clear_error(), 0;
        for (int axis = 0; axis < array->axes; axis++, wanted++) {
            if (*wanted < 0 && sizes[~*wanted] < 0) is_new |= (sizes[~*wanted] = array->shape[axis]) != gate->sizes[~*wanted];
            if (array->shape[axis] != (*wanted < 0 ? sizes[~*wanted] : *wanted)) return 0;
        }
    }
    if (!is_new) return 1;
    if (!sg_evaluate(gate->formulas, sizes, gate->values)) return 0;
    sg_resize(gate->call->image, gate->patches, gate->call->grids, gate->values);
    sg_memcpy(gate->sizes, sizes, gate->names * sizeof *sizes);
    return 1;
}

/* Python's own kind of function. The `self` of each is an array that holds its struct. */
#define SG_METHOD(name) static void *name(void *self, void *const *args, SG_UNUSED sg_int count)
#define SG_SELF ((const void *)sg_array_of(self)->data)

/* run(first, end, inputs, results, offered), where the last three are optional. Returns what sg_run does. */
SG_METHOD(sg_method_run) {
    void *const inputs = count > 2 ? args[2] : 0, *const results = count > 3 ? args[3] : 0, *const offered = count > 4 ? args[4] : 0;
    const sg_int first = sg_host.to_int(args[0]), end = sg_host.to_int(args[1]);
    return sg_host.from_int(sg_execute(SG_SELF, inputs, 0, results, offered, first, end, 0));
}

/* resize(patches, values) */
SG_METHOD(sg_method_resize) {
    const sg_call *const call = SG_SELF;
    sg_resize(call->image, (const void *)sg_array_of(args[0])->data, call->grids, (const void *)sg_array_of(args[1])->data);
    return sg_host.from_int(0);
}

/* takes(arguments) */
SG_METHOD(sg_method_takes) { return sg_host.from_int(sg_admit(SG_SELF, args[0])); }

/* run_briefly(arguments, results) says whether all went well. No Python runs meanwhile, in any thread. */
SG_METHOD(sg_method_run_briefly) {
    const sg_gate *const gate = SG_SELF;
    const sg_call *const call = gate->call;
    return sg_host.from_int(sg_admit(gate, args[0]) && !sg_execute(call, args[0], gate->used, args[1], 0, call->setup, call->end, 1));
}

/* Returns one of those functions, by its number. */
SG_EXPORT void *sg_connect(const sg_api *given, sg_int method, void *self) {
    static const struct { /* PyMethodDef. */
        const char *name;
        void *(*function)(void *, void *const *, sg_int);
        int flags;
        const char *doc;
    } methods[] = {{"run", sg_method_run, SG_FAST_CALL, 0},
                   {"resize", sg_method_resize, SG_FAST_CALL, 0},
                   {"takes", sg_method_takes, SG_FAST_CALL, 0},
                   {"run_briefly", sg_method_run_briefly, SG_FAST_CALL, 0}};
    if (!sg_host.header_bytes) sg_host = *given;
    return sg_host.new_function(methods + method, self, 0);
}
