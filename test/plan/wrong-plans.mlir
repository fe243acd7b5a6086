// RUN: nibble-opt %s --split-input-file --verify-diagnostics --target cpu --migraphx-to-kernel

// An error is at the line of the buffer or the step that it is about.
module attributes {nibble.stage = "migraphx", nibble.plan = {
  outputs = [{name = "y", type = "f32", lens = [4]}],
  steps = [
    // expected-error @+1 {{launch 1 calls the kernel 'absent', which the module does not define}}
    {kernel = "absent", writes = ["y"]}
  ]
}} {
}

// -----

module attributes {nibble.stage = "migraphx", nibble.plan = {
  arena = 256,
  temporaries = [
    {name = "t0", type = "f32", lens = [64], offset = 0},  // A comment, with a comma and a bracket ].
    // expected-error @+1 {{buffer 't1' takes bytes 256 to 512, but the arena has 256}}
    {name = "t1", type = "f32", lens = [64], offset = 256}
  ]
}} {
}
