//! The reference networks.

use std::fmt;

use tch::Tensor;
use tch::nn::{self, Path, Sequential};

const HIDDEN_UNITS: i64 = 128;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Model {
    /// One linear layer
    Linear,
    /// One hidden layer of 128 units, with ReLU
    Mlp,
}

impl Model {
    pub fn build(self, weights: &Path, inputs: i64, outputs: i64) -> Sequential {
        // PyTorch's own initialisation. tch's default is about 2.4 times as wide.
        let linear = |name: &str, inputs: i64, outputs| {
            let bound = 1.0 / (inputs as f64).sqrt();
            let config = nn::LinearConfig {
                ws_init: nn::Init::Uniform { lo: -bound, up: bound },
                ..Default::default()
            };
            nn::linear(weights / name, inputs, outputs, config)
        };
        match self {
            Self::Linear => nn::seq().add(linear("output", inputs, outputs)),
            Self::Mlp => (nn::seq())
                .add(linear("hidden", inputs, HIDDEN_UNITS))
                .add_fn(Tensor::relu)
                .add(linear("output", HIDDEN_UNITS, outputs)),
        }
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Linear => "a linear model",
            Self::Mlp => "an MLP",
        })
    }
}
