//! Functions of categories: `vocab` and `hash_bucket` turn texts into ids.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
use colfeed_common::excerpt;
use colfeed_tensor::{Buckets, IdMapper, IdRule, primitive};
use datafusion::logical_expr::{ColumnarValue, Expr};
use serde_json::json;

use super::by_key::TargetEncode;
use super::inverse::{Step, UndoArguments, Undoing};
use super::{
    ElementOrigin, FunctionKernel, IdOptions, IdSpace, OneHot, SplitFunction, StratifiedSplit, Texts,
    Vocabulary, call, kernel_of,
};
use crate::error::{Error, Result};
use crate::exec::RunContext;

/// The function's name, if `expr` is a call that takes its arguments as keys and not as quantities.
pub(crate) fn key_function(expr: &Expr) -> Option<&'static str> {
    let functions = [
        ("vocab", kernel_of::<Vocab>(expr).is_some()),
        ("hash_bucket", kernel_of::<HashBucket>(expr).is_some()),
        ("one_hot", kernel_of::<OneHot>(expr).is_some()),
        ("split", kernel_of::<SplitFunction>(expr).is_some() || kernel_of::<StratifiedSplit>(expr).is_some()),
        ("target_encode", kernel_of::<TargetEncode>(expr).is_some()),
    ];
    functions.into_iter().find_map(|(name, is_called)| is_called.then_some(name))
}

/// Whether `expr` is a call of `vocab` or `hash_bucket` that is ready to be evaluated.
pub(crate) fn makes_ids(expr: &Expr) -> bool {
    kernel_of::<Vocab>(expr).is_some() || kernel_of::<HashBucket>(expr).is_some()
}

/// The kernel of `vocab()`. Text that is null or not in the vocabulary gets the id after the last, unless
/// the ids are a label: see [`IdSpace::refuses_unseen`].
pub(super) struct Vocab {
    ids: Arc<IdSpace>,
    mapper: IdMapper,
}

pub(crate) fn vocab(
    input: Expr,
    input_type: &DataType,
    vocabulary: &Vocabulary,
    options: IdOptions,
) -> Result<Expr> {
    let from = if options.reserved > 0 { format!(" from {}", options.reserved) } else { String::new() };
    let named = options.name.as_ref().map_or_else(String::new, |name| format!(", {}", json!(name)));
    let name =
        format!("vocab<{} texts{from}, {:x}{named}>", vocabulary.index.texts().len(), vocabulary.digest);
    let mapper = IdMapper::new(IdRule::LookedUp(vocabulary.index.clone()));
    let kernel = Vocab { ids: IdSpace::of_vocabulary(vocabulary, options), mapper };
    Ok(call(name, Texts::id_type("vocab", input_type)?, kernel, vec![input]))
}

/// What to do about a label that is not in its vocabulary.
pub(super) const UNSEEN_LABEL_ADVICE: &str =
    "List every class with vocab(..., values => [...]), or drop such rows with WHERE";

impl FunctionKernel for Vocab {
    fn is_strict(&self) -> bool {
        self.ids.refuses_unseen.load(Ordering::Relaxed)
    }

    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let input = args[0].to_array(rows)?;
        let after_reserved = |mut ids: Vec<i64>| {
            ids.iter_mut().for_each(|id| *id += self.ids.options.reserved as i64);
            ids
        };
        if !input.data_type().is_nested() {
            let ids = after_reserved(self.mapper.ids_of(&input)?);
            // An id that is refused needs its text for the message, which the general way below has.
            if !self.is_strict() || !ids.iter().any(|id| self.ids.refuses(*id)) {
                return Ok(primitive::<i64>(ids.into()));
            }
        }
        let texts = Texts::of(&input)?;
        let ids = after_reserved(self.mapper.rule.ids_of(texts.all()));
        if self.is_strict()
            && let Some(at) =
                (0..rows).flat_map(|row| texts.positions(row)).find(|at| self.ids.refuses(ids[*at]))
        {
            return Err(Error::data(match texts.all().is_valid(at) {
                true => {
                    let text = excerpt(texts.all().value(at).as_bytes());
                    format!("the label {text} is not in its vocabulary. {UNSEEN_LABEL_ADVICE}")
                }
                false => {
                    "a label is missing, so it has no class in its vocabulary. Drop such rows with WHERE"
                        .to_owned()
                }
            }));
        }
        texts.shaped(ids)
    }

    fn undo(&self, _: &dyn UndoArguments) -> Option<Vec<Undoing>> {
        Some(vec![Ok(vec![Step::Class(self.ids.clone())])])
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        args.swap_remove(0).into_iter().map(|text| text.with_ids(&self.ids)).collect()
    }
}

/// The kernel of `hash_bucket()`. Null is hashed as the empty text.
struct HashBucket(Buckets, IdMapper);

pub(crate) fn hash_bucket(input: Expr, input_type: &DataType, buckets: Buckets) -> Result<Expr> {
    let name = format!("hash_bucket<{}>", buckets.count());
    let kernel = HashBucket(buckets, IdMapper::new(IdRule::Hashed(buckets)));
    Ok(call(name, Texts::id_type("hash_bucket", input_type)?, kernel, vec![input]))
}

impl FunctionKernel for HashBucket {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let input = args[0].to_array(rows)?;
        if !input.data_type().is_nested() {
            return Ok(primitive::<i64>(self.1.ids_of(&input)?.into()));
        }
        let texts = Texts::of(&input)?;
        texts.shaped(self.1.rule.ids_of(texts.all()))
    }

    fn describe(&self, mut args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        let ids = IdSpace::of_buckets(self.0);
        args.swap_remove(0).into_iter().map(|text| text.with_ids(&ids)).collect()
    }
}
