import numpy as np
from scipy import special

import npgrad
from tests.vjp_rules.table.kit import (
    COMPLEX,
    DOUBLE,
    Case,
    Exact,
    each,
    given,
    positive,
    real,
    uniform,
)

UNIT, SHAPE = uniform(0.1, 0.9, 2), uniform(0.5, 4, 2)
ORDERS = np.array([0, 3])


def ufuncs(names, *args, dtypes=DOUBLE, **kwargs):
    functions = [getattr(special, name) for name in names.split()]
    return [row for f in functions for row in Case(f, *args, dtypes=dtypes, **kwargs)]


def captured(func, *args, dtypes=DOUBLE, **kwargs):
    via = npgrad.differentiable(lambda *args, **kwargs: func(*args, **kwargs))
    return Case(func, *args, via=via, dtypes=dtypes, host_only=True, **kwargs)


def in_plane(func, *parameters):
    """With real parameters and a complex point."""

    def via(*args):
        return func(*args[:-2], args[-2] + 1j * args[-1])

    return Case(func, *parameters, positive(2), positive(), via=via, dtypes=DOUBLE)


ROWS = [
    Case(special.gammaln, each(positive(2, 3), positive()), orders=3),
    Case(special.digamma, positive(3)),
    ufuncs("erf erfc erfi erfcx dawsn ndtr log_ndtr rgamma", real(3)),
    ufuncs("erf wofz airy fresnel exp1", positive(2), dtypes=COMPLEX),
    ufuncs("expit log_expit", real(3), dtypes=(np.float64, np.float32)),
    ufuncs("expm1 exp2 exp10 cosm1 sindg cosdg tandg exprel", real(3)),
    ufuncs("j0 j1 i0 i1 i0e i1e airy", real(3)),
    ufuncs("gamma loggamma gammasgn log1p cbrt cotdg entr spence expi sici shichi", positive(2)),
    ufuncs("y0 y1 k0 k1 k0e k1e airye", positive(2)),
    ufuncs("erfinv erfcinv ndtri logit ellipk ellipkm1 ellipe", UNIT),
    ufuncs("ndtri_exp", uniform(-3, -0.2, 3)),
    ufuncs("beta betaln poch xlogy xlog1py rel_entr kl_div powm1 elliprc", positive(2), positive()),
    ufuncs("binom", uniform(3, 5, 2), positive()),
    ufuncs("huber pseudo_huber owens_t stdtr", positive(), real(3)),
    ufuncs("boxcox boxcox1p inv_boxcox inv_boxcox1p", positive(2), given([0.0, 0.4])),
    ufuncs("gammainc gammaincc chdtr chdtrc", SHAPE, SHAPE),
    ufuncs("gammaincinv gammainccinv chdtri stdtrit", uniform(2, 4, 2), UNIT),
    ufuncs("betainc betaincc betaincinv betainccinv fdtr fdtrc fdtri", uniform(2, 4), SHAPE, UNIT),
    ufuncs("pdtr pdtrc yn kn expn", ORDERS, positive(2)),
    ufuncs("jv yv iv kv kve jve yve ive hankel1 hankel2 hankel1e hankel2e", real(2), positive(2)),
    ufuncs("jve yve ive", 1.3, positive(2), dtypes=COMPLEX),
    *[in_plane(f, real(2)) for f in (special.jve, special.ive, special.kv, special.hankel2e)],
    ufuncs("ellipkinc ellipeinc ellipj", given([0.7, -4.0]), UNIT),
    ufuncs("elliprf elliprd elliprg", positive(2), positive(), positive()),
    ufuncs("elliprj", positive(2), positive(), positive(), positive()),
    ufuncs("voigt_profile", real(2), given([0.01, 0.8]), positive()),
    ufuncs("hyp0f1", positive(), real(2)),
    ufuncs("hyp1f1 hyperu", real(), uniform(0.2, 0.8), positive(2)),
    ufuncs("hyp2f1", real(), real(2), positive(), uniform(-0.3, 0.3, 2)),
    in_plane(special.hyp1f1, real(), positive()),
    ufuncs("eval_legendre eval_chebyt eval_chebyu eval_laguerre", ORDERS, real(2)),
    ufuncs("eval_hermite eval_hermitenorm", ORDERS, real(2)),
    ufuncs("eval_genlaguerre eval_gegenbauer", ORDERS, 0.7, real(2)),
    ufuncs("eval_jacobi", ORDERS, 0.7, 1.2, real(2)),
    captured(special.polygamma, ORDERS, positive(2)),
    captured(special.zeta, 2.5, positive(2)),
    captured(special.lambertw, positive(2), k=each(0, -1)),
    captured(special.spherical_jn, ORDERS, positive(2), derivative=each(False, True)),
    captured(special.spherical_yn, ORDERS, positive(2)),
    captured(special.spherical_in, ORDERS, positive(2)),
    captured(special.spherical_kn, ORDERS, positive(2)),
    captured(special.logsumexp, real(2, 3), axis=each(None, -1), keepdims=each(False, True)),
    captured(special.logsumexp, real()),
    captured(special.logsumexp, real(2, 3), axis=0, b=positive(3)),
    captured(special.logsumexp, real(2, 3), 1, real(3), return_sign=True, dtypes=DOUBLE + COMPLEX),
    captured(special.softmax, real(2, 3), axis=each(None, 1)),
    captured(special.log_softmax, real(2, 3), axis=each(None, 0)),
    Exact(lambda x: special.logsumexp(x), [1e17, 1e17, -np.inf], grad=[0.5, 0.5, 0.0]),
    Exact(lambda y: special.xlogy([0.0, 2.0], y), [0.0, 4.0], grad=[0.0, 0.5]),
    Exact(lambda a: special.gammainc(a, [0.0, np.inf]), [0.5, 2.0], grad=[0.0, 0.0]),
    Exact(special.rgamma, [0.0, -1.0, -2.0], grad=[1.0, -1.0, 2.0]),
    Exact(special.ellipk, [0.0], grad=[np.pi / 8]),
    Exact(special.j1, [0.0], grad=[0.5]),
    Exact(special.log_ndtr, [-1e8, 50.0], grad=[1e8, 0.0]),
    Exact(lambda w: special.logsumexp(np.log(w)), [0.0, 1.0], grad=[np.nan, 1.0], warns=True),
    Exact(special.entr, [0.0], grad=[np.inf], warns=True),
]
vars(special.sph_harm_y).setdefault("__name__", "sph_harm_y")  # SciPy 1.15 gives it none.
ROWS += [captured(special.sph_harm_y, 2, np.arange(-3, 3), uniform(-4, 4, 6), real())]
