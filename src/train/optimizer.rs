//! SGD and Adam. tch's optimizers do not expose their state, which a checkpoint needs in order to resume.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tch::{TchError, Tensor};

/// How slowly Adam's running means of the gradient and of its square forget. These are PyTorch's defaults.
const BETAS: [f64; 2] = [0.9, 0.999];
const EPSILON: f64 = 1e-8;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerKind {
    Adam,
    Sgd,
}

/// A weight tensor, and what the optimizer keeps for it.
struct Parameter {
    weight: Tensor,
    /// For Adam, the running means of the gradient and of its square. SGD keeps nothing.
    moments: Option<[Tensor; 2]>,
}

/// Updates a network's weights in place.
pub struct Optimizer {
    learning_rate: f64,
    parameters: BTreeMap<String, Parameter>,
}

impl Optimizer {
    pub fn new(
        kind: OptimizerKind,
        learning_rate: f64,
        weights: impl IntoIterator<Item = (String, Tensor)>,
    ) -> Self {
        let with_moments = |(name, weight): (String, Tensor)| {
            let moments = (kind == OptimizerKind::Adam).then(|| [weight.zeros_like(), weight.zeros_like()]);
            (name, Parameter { weight, moments })
        };
        Self { learning_rate, parameters: weights.into_iter().map(with_moments).collect() }
    }

    /// Adam's running means by name. They share their memory with the optimizer, so writing to them restores
    /// it.
    pub fn state(&self) -> impl Iterator<Item = (String, Tensor)> {
        self.parameters.iter().flat_map(|(name, Parameter { moments, .. })| {
            (1..)
                .zip(moments.iter().flatten())
                .map(move |(order, moment)| (format!("moment{order}.{name}"), moment.shallow_clone()))
        })
    }

    /// Backpropagates `loss`, and updates every weight. `step` counts from 1.
    pub fn step(&mut self, loss: &Tensor, step: u64) -> Result<(), TchError> {
        loss.f_backward()?;
        let _no_gradients = tch::no_grad_guard();
        let [first_bias, second_bias] = BETAS.map(|beta| 1.0 - beta.powf(step as f64));
        for Parameter { weight, moments } in self.parameters.values_mut() {
            let gradient = weight.f_grad()?;
            let _ = match moments {
                None => weight.f_sub_(&gradient.f_mul_scalar(self.learning_rate)?)?,
                Some([mean, square]) => {
                    let _ = mean.f_lerp_(&gradient, 1.0 - BETAS[0])?;
                    let _ = square.f_lerp_(&gradient.f_square()?, 1.0 - BETAS[1])?;
                    // The step size goes into the divisor, which saves a pass over the weights.
                    let scale = -first_bias / self.learning_rate;
                    let divisor = square
                        .f_sqrt()?
                        .f_mul_scalar_(scale / second_bias.sqrt())?
                        .f_add_scalar_(scale * EPSILON)?;
                    weight.f_addcdiv_(mean, &divisor)?
                }
            };
            weight.zero_grad();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tch::nn::{self, OptimizerConfig};

    use super::*;

    #[test]
    fn steps_match_libtorch() {
        for kind in [OptimizerKind::Adam, OptimizerKind::Sgd] {
            let stores = [(); 2].map(|()| nn::VarStore::new(tch::Device::Cpu));
            let weights = stores
                .each_ref()
                .map(|store| store.root().var_copy("w", &Tensor::from_slice(&[1f32, -2.0, 0.5])));
            let mut ours = Optimizer::new(kind, 0.01, stores[0].variables());
            let mut theirs = match kind {
                OptimizerKind::Adam => nn::Adam::default().build(&stores[1], 0.01).unwrap(),
                OptimizerKind::Sgd => nn::Sgd::default().build(&stores[1], 0.01).unwrap(),
            };
            for step in 1..50 {
                let loss = |weight: &Tensor| (weight - (step as f64).sin()).square().sum(None);
                ours.step(&loss(&weights[0]), step).unwrap();
                theirs.backward_step(&loss(&weights[1]));
                assert!(weights[0].allclose(&weights[1], 1e-5, 1e-6, false), "{kind:?} at step {step}");
            }
        }
    }
}
