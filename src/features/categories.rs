//! Functions of categories: `vocab` and `hash_bucket` turn texts into ids, `one_hot` turns ids into a
//! tensor, and `split` assigns rows to splits by a key.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use colfeed_common::excerpt;
use colfeed_tensor::{Buckets, Dtype, IdMapper, IdRule, TensorType, as_lists, list_item, primitive};
use datafusion::logical_expr::{ColumnarValue, Expr};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::texts::{Texts, items_of};
use super::{ElementOrigin, FunctionKernel, IdOptions, IdSpace, Timing, Vocabulary, call, kernel_of};
use crate::error::{Error, Result, type_name};
use crate::exec::RunContext;

/// The function's name, if `expr` is a call that takes its arguments as keys and not as quantities.
pub(crate) fn key_function(expr: &Expr) -> Option<&'static str> {
    let functions = [
        ("vocab", kernel_of::<Vocab>(expr).is_some()),
        ("hash_bucket", kernel_of::<HashBucket>(expr).is_some()),
        ("one_hot", kernel_of::<OneHot>(expr).is_some()),
        ("split", kernel_of::<SplitFunction>(expr).is_some()),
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

/// The kernel of `one_hot()`, with the type of its result. A list of ids sets a 1 for each of them.
pub(crate) struct OneHot(TensorType);

pub(crate) fn one_hot(input: Expr, input_type: &DataType, classes: usize) -> Result<Expr> {
    let id = list_item(input_type).unwrap_or(input_type);
    if !(id.is_numeric() || id.is_null() || *id == DataType::Boolean) {
        return Err(Error::sql(format!(
            "one_hot() takes an id or a list of ids, not {}. For text, use one_hot(vocab(...), n)",
            type_name(input_type)
        )));
    }
    let tensor = TensorType::flat(Dtype::Float32, classes);
    Ok(call(format!("one_hot<{classes}>"), tensor.data_type(), OneHot(tensor), vec![input]))
}

impl FunctionKernel for OneHot {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, run: &RunContext) -> Result<ArrayRef> {
        let input = args[0].to_array(rows)?;
        let classes = self.0.width();
        let lists = as_lists(&input)?;
        let ids = cast(lists.as_ref().map_or(&input, ListArray::values).as_ref(), &DataType::Float64)?;
        let ids = ids.as_primitive::<Float64Type>();
        let mut out = run.pool.buffer::<f32>(rows * classes)?;
        out.fill(0.0);
        for (row, out) in out.chunks_exact_mut(classes).enumerate() {
            let positions = lists.as_ref().map_or(row..row + 1, |lists| items_of(lists, row));
            for id in positions.filter(|at| ids.is_valid(*at)).map(|at| ids.value(at)) {
                if id < 0.0 || id >= classes as f64 || id.fract() != 0.0 {
                    return Err(Error::data(format!(
                        "the id {id} is outside the range of one_hot(..., {classes}), which is the integers from 0 to {}. For ids from vocab(), leave room for unseen text, which gets the id after the last",
                        classes - 1
                    )));
                }
                out[id as usize] = 1.0;
            }
        }
        Ok(self.0.array(primitive(out.freeze(rows * classes)), input.logical_nulls()))
    }

    fn describe(&self, args: Vec<Vec<ElementOrigin>>) -> Vec<ElementOrigin> {
        let id = &args[0][0];
        let texts = id.ids.as_ref().map(|ids| ids.values()).unwrap_or_default();
        let reserved = id.ids.as_ref().map_or(0, |ids| ids.options.reserved);
        let class =
            |at: usize| texts.get(at).filter(|_| at >= reserved).cloned().unwrap_or_else(|| at.to_string());
        (0..self.0.width())
            .map(|at| ElementOrigin { name: format!("{}={}", id.name, class(at)), ..id.clone() })
            .collect()
    }

    fn timing(&self) -> Timing {
        Timing::Bulky
    }
}

/// The kernel of `split()`. It hashes a row's keys to a number in `[0, 1)`, and gives the name of the split
/// whose share of that range has the number. A null key gives null.
#[derive(Clone)]
pub(crate) struct SplitFunction {
    /// Each split's name and fraction, in the order in which they share out the range.
    pub fractions: Vec<(String, f64)>,
    pub seed: u64,
}

impl SplitFunction {
    pub fn plan(self, keys: Vec<Expr>) -> Expr {
        // Functions are compared by name, so the splits' names are quoted as JSON to keep different calls
        // apart.
        let describe = |(name, fraction): &(String, f64)| format!("({}, {})", json!(name), json!(fraction));
        let fractions: Vec<String> = self.fractions.iter().map(describe).collect();
        call(format!("split<[{}], seed {}>", fractions.join(", "), self.seed), DataType::Utf8, self, keys)
    }
}

impl FunctionKernel for SplitFunction {
    fn evaluate(&self, args: &[ColumnarValue], rows: usize, _: &RunContext) -> Result<ArrayRef> {
        let keys: Vec<Texts> =
            args.iter().map(|key| Texts::of(&key.to_array(rows)?)).collect::<Result<_>>()?;
        let name = |row: usize| {
            let mut parts = keys.iter().flat_map(|key| key.in_row(row));
            let hash =
                parts.try_fold(self.seed, |seed, text| Some(xxh3_64_with_seed(text?.as_bytes(), seed)))?;
            // The top 53 bits of the hash, which is all that a double holds, as a number in [0, 1).
            let mut rest = (hash >> 11) as f64 / (1u64 << 53) as f64;
            // If rounding leaves some of the range over, that goes to the last split.
            let mut chosen = None;
            for (name, fraction) in self.fractions.iter().filter(|(_, fraction)| *fraction > 0.0) {
                chosen = Some(name);
                rest -= fraction;
                if rest < 0.0 {
                    break;
                }
            }
            chosen
        };
        Ok(Arc::new((0..rows).map(name).collect::<StringArray>()))
    }
}
