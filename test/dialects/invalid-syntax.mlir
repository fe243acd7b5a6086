// RUN: nibble-opt %s --split-input-file --verify-diagnostics

func.func @unknown_operation(%a: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1 {{unknown operation 'migraphx.sigmod'; did you mean 'migraphx.sigmoid'?}}
  %0 = migraphx.sigmod %a : <4xf32, 1> -> <4xf32, 1>
  return
}

// -----

func.func @unknown_generic_operation(%a: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1 {{unregistered operation 'migraphx.frob'}}
  %0 = "migraphx.frob"(%a) : (!migraphx.shaped<4xf32, 1>) -> !migraphx.shaped<4xf32, 1>
  return
}

// -----

func.func @missing_operand(%a: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1 {{expected ',' and the operand in_b of 'migraphx.add', not ': <4xf32, 1>}}
  %0 = migraphx.add %a : <4xf32, 1> -> <4xf32, 1>
  return
}

// -----

func.func @missing_type(%a: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1 {{'migraphx.quantizelinear' needs one type for each of its operands}}
  %0 = migraphx.quantizelinear %a, %a, %a : <4xf32, 1>, <4xf32, 1> -> <4xf32, 1>
  return
}

// -----

func.func @arrow_on_convert(%a: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1 {{expected 'to' and the result type}}
  %0 = migraphx.convert %a : <4xf32, 1> -> <4xf16, 1>
  return
}

// -----

func.func @tensor_type(%a: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1 {{expected a shaped type such as <3x7xf16, 7x1>, not 'tensor<4xf32>}}
  %0 = migraphx.neg %a : tensor<4xf32> -> <4xf32, 1>
  return
}

// -----

func.func @missing_attribute(%a: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1 {{attribute "axis" is expected but not provided}}
  %0 = migraphx.softmax %a : <4xf32, 1> -> <4xf32, 1>
  return
}

// -----

func.func @attribute_of_wrong_kind(%a: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1 {{expected base attribute 'builtin.integer' but got 'builtin.array'}}
  %0 = migraphx.softmax %a {axis = [0]} : <4xf32, 1> -> <4xf32, 1>
  return
}

// -----

func.func @unclosed_literal(%a: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1 {{this '(' is never closed}}
  %0 = migraphx.literal(dense<1.0> : tensor<4xf32> : <4xf32, 1>
  return
}

// -----

func.func @error_after_a_long_operation(%a: !migraphx.shaped<4xf32, 1>) {
  %0 = migraphx.add %a,
      %a : <4xf32, 1>,
      <4xf32, 1> -> <4xf32, 1>
  %1 = migraphx.add %0,
      // expected-error @+1 {{use of undeclared SSA value name}}
      %b : <4xf32, 1>, <4xf32, 1> -> <4xf32, 1>
  return
}

// -----

// expected-note @+1 {{prior use here}}
func.func @other_strides_than_defined(%a: !migraphx.shaped<4xf32, 1>) {
  // expected-error @+1 {{expects different type than prior uses: '!migraphx.shaped<4xf32, 0>' vs '!migraphx.shaped<4xf32, 1>'}}
  %0 = migraphx.neg %a : <4xf32, 0> -> <4xf32, 1>
  return
}

// -----

// expected-error @+1 {{has 2 lengths but 1 strides}}
func.func private @too_few_strides(!migraphx.shaped<3x7xf16, 1>)

// -----

// expected-error @+1 {{needs a rank, a scalar element and one stride for each axis}}
func.func private @too_few_generic_strides(!migraphx.shaped<tensor<3x7xf16>, strided<[1]>>)

// -----

// expected-error @+1 {{past the limit of 18 digits}}
func.func private @endless_length(!migraphx.shaped<99999999999999999999xf16, 1>)

// -----

// expected-error @+1 {{unknown element type 'float'}}
func.func private @unknown_element(!migraphx.shaped<7xfloat, 1>)

// -----

func.func @no_first_operand(%x: !migraphx.shaped<2x2xf32, 2x1>) {
  // expected-error @+1 {{expected an operand}}
  %0 = migraphx.dot , %x : <2x2xf32, 2x1>, <2x2xf32, 2x1> -> <2x2xf32, 2x1>
  return
}

// -----

// expected-error @+1 {{past the limit of 18 digits}}
func.func private @long_in_the_generic_form(!migraphx.shaped<tensor<9223372036854775807xf32>, strided<[1]>>)
