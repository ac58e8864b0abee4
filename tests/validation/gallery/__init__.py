"""Forty textbook regressions, written with no regard to the sampler.

`GALLERY` maps a name to a function that returns a `pm.Model` or an unbuilt `bambi.Model`.
"""

from . import choices, curves, formulas, glms, latent, limited, multilevel, shrinkage

GALLERY = {
    "prestige-interaction": glms.prestige_interaction,
    "wells-logistic": glms.wells_logistic,
    "menarche-probit": glms.menarche_probit,
    "insurance-poisson": glms.insurance_poisson,
    "quine-negative-binomial": glms.quine_negative_binomial,
    "trees-gamma": glms.trees_gamma,
    "gasoline-beta": glms.gasoline_beta,
    "stackloss-student": glms.stackloss_student,
    "urine-quantile": glms.urine_quantile,
    "housing-ordinal": choices.housing_ordinal,
    "work-categorical": choices.work_categorical,
    "travel-conditional-logit": choices.travel_conditional_logit,
    "aggression-item-response": choices.aggression_item_response,
    "veteran-weibull": limited.veteran_weibull,
    "mastectomy-piecewise-hazard": limited.mastectomy_piecewise_hazard,
    "affairs-tobit": limited.affairs_tobit,
    "articles-zero-inflated": limited.articles_zero_inflated,
    "hours-hurdle": limited.hours_hurdle,
    "radon-centred": multilevel.radon_centred,
    "sleep-lkj": multilevel.sleep_lkj,
    "herds-non-centred": multilevel.herds_non_centred,
    "epilepsy-poisson": multilevel.epilepsy_poisson,
    "penicillin-crossed": multilevel.penicillin_crossed,
    "motorcycle-spline": curves.motorcycle_spline,
    "puromycin-michaelis-menten": curves.puromycin_michaelis_menten,
    "orange-growth": curves.orange_growth,
    "theophylline-compartment": curves.theophylline_compartment,
    "media-mix": curves.media_mix,
    "divorce-measurement-error": latent.divorce_measurement_error,
    "exposure-replicates": latent.exposure_replicates,
    "airquality-imputed": latent.airquality_imputed,
    "crime-horseshoe": shrinkage.crime_horseshoe,
    "birthweight-lasso": shrinkage.birthweight_lasso,
    "cars-r2d2": shrinkage.cars_r2d2,
    "bambi-teeth-anova": formulas.bambi_teeth_anova,
    "bambi-orthodont-slopes": formulas.bambi_orthodont_slopes,
    "bambi-bacteria-logistic": formulas.bambi_bacteria_logistic,
    "bambi-poverty-ordinal": formulas.bambi_poverty_ordinal,
    "bambi-leukaemia-censored": formulas.bambi_leukaemia_censored,
    "bambi-distributional-spline": formulas.bambi_distributional_spline,
}
