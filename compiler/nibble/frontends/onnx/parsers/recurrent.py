"""RNN, GRU, LSTM, and the LSTM with 8-bit weights that ONNX Runtime's dynamic quantiser writes."""

from nibble.builders import recurrent
from nibble.builders.arguments import require_lens
from nibble.builders.basic import pick
from nibble.builders.recurrent import GateProduct, RecurrentAttributes, RecurrentLayer, build_lstm
from nibble.frontends.onnx.parser import parses, parses_contrib
from nibble.frontends.onnx.parsers.integer import dynamic_quantize_matmul
from nibble.graph import Value

parses("RNN")(recurrent.rnn)
parses("GRU")(recurrent.gru)
parses("LSTM")(recurrent.lstm)


def _quantized_product(name: str, stored: Value, scale: Value, zero_point: Value) -> GateProduct:
    """The gate product for 8-bit weights. Each direction has one scale and zero point, or one for each column."""
    require_lens(name, stored, ("directions", "input", "gates"))
    directions, _, columns = stored.lens
    require_lens(f"{name}_scale", scale, (directions,), (directions, columns))
    require_lens(f"{name}_zero_point", zero_point, (directions,), (directions, columns))

    def product(x: Value, weights: Value, direction: int) -> Value:
        parameters = pick(scale, 0, direction), pick(zero_point, 0, direction)
        return dynamic_quantize_matmul(x, weights.transpose((1, 0)), *parameters)

    return product


@parses_contrib("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero_point: Value,
    r_scale: Value,
    r_zero_point: Value,
    *,
    given: RecurrentAttributes,
    input_forget: bool = False,
) -> tuple[Value, ...]:
    """An LSTM that quantises its input once, and its hidden state at each step. Its weights are LSTM's, transposed."""
    products = _quantized_product("W", w, w_scale, w_zero_point), _quantized_product("R", r, r_scale, r_zero_point)
    w, r = w.transpose((0, 2, 1)), r.transpose((0, 2, 1))
    layer = RecurrentLayer(x, w, r, bias, sequence_lens, given, False, *products)
    return build_lstm(layer, initial_h, initial_c, peepholes, input_forget)
