//! The small networks that `colfeed train` offers.

use std::fmt;

use serde::{Deserialize, Serialize};
use tch::nn::{self, Path, SequentialT};
use tch::{Kind, Tensor};

use super::Categories;
use crate::error::CommandResult;

const HIDDEN_UNITS: i64 = 128;
const EMBEDDING_SIZE: i64 = 32;
const CONVOLUTION_CHANNELS: [i64; 2] = [20, 50];
const KERNEL_SIDE: i64 = 5;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Model {
    /// One linear layer
    Linear,
    /// One hidden layer of 128 units
    Mlp,
    /// Two 5 x 5 convolution and pooling stages of 20 and 50 channels, then the hidden layer
    Cnn,
    /// An embedding of 32 for each id, then the hidden layer
    Ngram,
}

/// All that it takes to build a network again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Architecture {
    pub model: Model,
    /// The shape of one row of features.
    pub shape: Vec<i64>,
    /// For `Ngram`: one more than the largest id.
    pub ids: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub categories: Option<Categories>,
    pub outputs: i64,
    pub dropout: f64,
    pub conv_dropout: f64,
}

/// PyTorch's initialisation for a layer with this many inputs. tch's default range is about 2.4 times as
/// wide.
fn weight_init(inputs: i64) -> nn::Init {
    let bound = 1.0 / (inputs as f64).sqrt();
    nn::Init::Uniform { lo: -bound, up: bound }
}

fn linear(path: Path, inputs: i64, outputs: i64) -> nn::Linear {
    nn::linear(path, inputs, outputs, nn::LinearConfig { ws_init: weight_init(inputs), ..Default::default() })
}

impl Architecture {
    /// The kind of tensor that the network takes.
    pub fn input_kind(&self) -> Kind {
        if self.model == Model::Ngram { Kind::Int64 } else { Kind::Float }
    }

    /// Builds the network, and creates its weights under `weights`.
    pub fn build(&self, weights: &Path) -> CommandResult<SequentialT> {
        let inputs: i64 = self.shape.iter().product();
        let flat = || nn::seq_t().add_fn(move |rows| rows.view([-1, inputs]));
        let with_embeddings = || match &self.categories {
            Some(categories) => categories.embedding(weights, inputs),
            None => Ok((flat(), inputs)),
        };
        let (body, width) = match self.model {
            Model::Linear => {
                let (body, width) = with_embeddings()?;
                return Ok(body.add(linear(weights / "output", width, self.outputs)));
            }
            Model::Mlp => with_embeddings()?,
            Model::Cnn => self.convolutions(weights)?,
            Model::Ngram => {
                let config = nn::EmbeddingConfig {
                    ws_init: nn::Init::Randn { mean: 0.0, stdev: 0.1 },
                    ..Default::default()
                };
                (
                    flat().add(nn::embedding(weights / "embedding", self.ids, EMBEDDING_SIZE, config)),
                    inputs * EMBEDDING_SIZE,
                )
            }
        };
        let dropout = self.dropout;
        Ok(body
            .add_fn(Tensor::flat_view)
            .add(linear(weights / "hidden", width, HIDDEN_UNITS))
            .add_fn_t(move |units, training| units.relu().dropout(dropout, training))
            .add(linear(weights / "output", HIDDEN_UNITS, self.outputs)))
    }

    /// Builds the CNN's convolution stages. Also returns how many values they give for each row.
    fn convolutions(&self, weights: &Path) -> CommandResult<(SequentialT, i64)> {
        let (mut channels, mut sides) = match self.shape[..] {
            [height, width] => (1, [height, width]),
            [channels, height, width] => (channels, [height, width]),
            _ => return Err(format!(
                "cnn needs features of shape [h, w] or [c, h, w], not {:?}. Use tensor(..., shape => [h, w])",
                self.shape
            )
            .into()),
        };
        let mut network = nn::seq_t().add_fn(move |rows| rows.view([-1, channels, sides[0], sides[1]]));
        for (stage, outputs) in (1..).zip(CONVOLUTION_CHANNELS) {
            // A small picture is padded, so that something is left of it.
            let padding = if sides.iter().any(|side| *side <= KERNEL_SIDE) { KERNEL_SIDE / 2 } else { 0 };
            let config = nn::ConvConfig {
                padding,
                ws_init: weight_init(channels * KERNEL_SIDE * KERNEL_SIDE),
                ..Default::default()
            };
            let dropout = self.conv_dropout;
            network = network
                .add(nn::conv2d(weights / format!("conv{stage}"), channels, outputs, KERNEL_SIDE, config))
                .add_fn_t(move |maps, training| {
                    maps.max_pool2d(2, 2, 0, 1, true).relu().feature_dropout(dropout, training)
                });
            channels = outputs;
            sides = sides.map(|side| {
                let convolved = side + 2 * padding - KERNEL_SIDE + 1;
                // Pooling halves a side, and rounds up.
                (convolved + 1) / 2
            });
        }
        Ok((network, channels * sides[0] * sides[1]))
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.model {
            Model::Linear => "a linear model",
            Model::Mlp => "an MLP",
            Model::Cnn => "a CNN",
            Model::Ngram => "an n-gram model",
        };
        write!(f, "{name} on features {:?}", self.shape)?;
        self.categories
            .iter()
            .try_for_each(|ids| write!(f, " and embeddings of {} [{}]", ids.column, ids.sizes.len()))
    }
}
