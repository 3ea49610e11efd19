//! The sizes of real models' tensors, in the order that PyTorch lists their parameters.

use std::fmt;

pub struct Shapes {
    pub name: &'static str,
    pub lens: Vec<usize>,
}

impl Shapes {
    pub fn total(&self) -> usize {
        self.lens.iter().sum()
    }
}

/// As `peers.py` takes them.
impl fmt::Display for Shapes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lens.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
    }
}

fn linear(inputs: usize, outputs: usize) -> [usize; 2] {
    [inputs * outputs, outputs]
}

pub fn distilgpt2() -> Shapes {
    let (d, norm) = (768, [768; 2]);
    let block = [norm, linear(d, 3 * d), linear(d, d), norm, linear(d, 4 * d), linear(4 * d, d)];
    let lens = [vec![50_257 * d, 1024 * d], block.concat().repeat(6), norm.to_vec()].concat();
    counted("distilgpt2", lens, 81_912_576)
}

fn mini_lm() -> Shapes {
    let (d, norm) = (384, [384; 2]);
    let rest = [norm, linear(d, 4 * d), linear(4 * d, d), norm];
    let block = [linear(d, d).repeat(4), rest.concat()].concat();
    let lens = [vec![30_522 * d, 512 * d, 2 * d, d, d], block.repeat(6), linear(d, d).to_vec()];
    counted("all-MiniLM-L6-v2", lens.concat(), 22_713_216)
}

fn resnet18() -> Shapes {
    // Each with its batch norm.
    let conv = |inputs: usize, outputs: usize, size: usize| {
        [inputs * outputs * size * size, outputs, outputs]
    };
    let mut lens = conv(3, 64, 7).to_vec();
    for (inputs, width) in [(64, 64), (64, 128), (128, 256), (256, 512)] {
        lens.extend([conv(inputs, width, 3), conv(width, width, 3)].concat());
        lens.extend(if inputs == width { vec![] } else { conv(inputs, width, 1).to_vec() });
        lens.extend(conv(width, width, 3).repeat(2));
    }
    lens.extend(linear(512, 1000));
    counted("resnet18", lens, 11_689_512)
}

/// Three hidden layers of 256, between 64 observations and 8 actions.
fn policy() -> Shapes {
    let lens = [linear(64, 256), linear(256, 256), linear(256, 256), linear(256, 8)].concat();
    Shapes { name: "a 3×256 policy", lens }
}

fn counted(name: &'static str, lens: Vec<usize>, published: usize) -> Shapes {
    let shapes = Shapes { name, lens };
    assert_eq!(shapes.total(), published, "{name}");
    shapes
}

pub fn all() -> [Shapes; 4] {
    [distilgpt2(), mini_lm(), resnet18(), policy()]
}
