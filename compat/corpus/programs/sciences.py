"""Scripts from many sciences, each of which reaches a compiled part of SciPy."""

import math

import numpy as np
import scipy.linalg as la
import scipy.sparse as sp
from scipy import constants, integrate, interpolate, ndimage, optimize, signal, special, stats
from scipy.sparse.linalg import eigsh, expm_multiply
from scipy.spatial import ConvexHull, cKDTree

from registry import case

rng = np.random.default_rng(31)


yy, xx = np.mgrid[:8, :8]
speckle = rng.normal(0, 0.05, (8, 8))


@case("scipy", "ndimage microscopy", [3.3, 4.1, 1.6, 1.0])
def cell_segmentation(p):
    img = p[3] * np.exp(-((xx - p[0]) ** 2 + (yy - p[1]) ** 2) / (2 * p[2] ** 2)) + speckle
    img = ndimage.median_filter(img, size=3)
    img = img - ndimage.grey_opening(img, size=(5, 5))
    labels, n = ndimage.label(img > 0.2)
    brightness = ndimage.sum(img, labels, range(1, n + 1))
    cy, cx = ndimage.center_of_mass(img)
    return brightness.max() + cy * cx + np.hypot(ndimage.sobel(img, 0), 1.0).mean()


click = rng.normal(0, 1, 48)


@case("scipy", "signal audio", [1200.0, 3000.0, 2.0])
def crossover_design(p):
    fs = 16000
    sos = signal.butter(4, p[0], fs=fs, output="sos")
    b, a = signal.iirnotch(p[1], p[2], fs)
    w, h = signal.freqz(b, a, worN=16, fs=fs)
    taps = signal.firwin(9, p[1], fs=fs)
    out = signal.resample_poly(signal.lfilter(taps, 1.0, signal.sosfilt(sos, click)), 2, 3)
    return np.sqrt(np.mean(out**2)) + np.mean(np.abs(h) ** 2)


@case("scipy", "sparse quantum", [1.0, 0.3, 0.1])
def double_well_levels(p):
    n = 20
    x, dx = np.linspace(-3, 3, n, retstep=True)
    V = p[0] * (x**2 - 1) ** 2 + p[1] * x + p[2] * x**2
    H = -0.5 * sp.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(n, n)) / dx**2 + sp.diags(V)
    E, psi = eigsh(H.tocsc(), k=2, sigma=-5.0)
    dipole = np.sum(psi[:, 0] * x * psi[:, 1]) ** 2
    return E[1] - E[0] + dipole


dose_times = np.array([0.25, 0.5, 1, 2, 4, 6, 8, 12.0])


@case("solver", "pharmacology", [1.2, 4.0, 30.0], tol=1e-5)
def oral_dose(p):
    ka, CL, V = p
    sol = integrate.solve_ivp(
        lambda t, a: [-ka * a[0], ka * a[0] - CL / V * a[1]],
        (0, 12),
        [100.0, 0.0],
        dense_output=True,
        rtol=1e-9,
        atol=1e-10,
    )
    conc = sol.sol(dose_times)[1] / V
    fit = stats.linregress(dose_times[-3:], np.log(conc[-3:]))
    return np.trapezoid(conc, dose_times) - conc[-1] / fit.slope


@case("scipy", "interpolate aerodynamics", [0.12, 0.03, 0.4])
def aerofoil_shape(p):
    x = 0.5 * (1 - np.cos(np.linspace(0, np.pi, 10)))
    yt = 5 * p[0] * (0.2969 * np.sqrt(x) - 0.126 * x - 0.3516 * x**2 + 0.2843 * x**3)
    yc = np.where(x < p[2], p[1] / p[2] ** 2 * (2 * p[2] * x - x**2), 0.0)
    aft = x >= p[2]
    yc[aft] = p[1] / (1 - p[2]) ** 2 * (1 - 2 * p[2] + 2 * p[2] * x[aft] - x[aft] ** 2)
    tck = interpolate.splrep(x, yc, s=0)
    theta = np.linspace(0.05, np.pi - 0.05, 15)
    slope = interpolate.splev(0.5 * (1 - np.cos(theta)), tck, der=1)
    alpha0 = -integrate.simpson(slope * (np.cos(theta) - 1), x=theta) / np.pi
    area = interpolate.InterpolatedUnivariateSpline(x, 2 * yt).integral(0, 1)
    return alpha0 + area


@case("scipy", "linalg earthquake", [3.0, 2.5, 2.0, 0.05])
def shear_building(p):
    k = p[:3] * 100
    K = np.diag(k + np.append(k[1:], 0)) - np.diag(k[1:], 1) - np.diag(k[1:], -1)
    M = np.diag([2.0, 1.5, 1.0])
    w2, phi = la.eig(K, M)
    order = np.argsort(w2.real)
    w, phi = np.sqrt(w2.real[order]), phi[:, order]
    phi /= phi[-1]
    gamma = phi.T.dot(M).sum(1) / np.diag(phi.T @ M @ phi)
    Sa = np.interp(2 * np.pi / w, [0, 0.15, 0.5, 2], [1, 2.5, 2.5, 0.6])
    return la.norm(gamma * Sa / w**2) * math.sqrt(0.1 / (0.05 + p[3]))


wells = rng.uniform(0, 10, (8, 2))
grade = rng.lognormal(0, 0.4, 8)
blocks = wells.mean(0) + rng.uniform(-0.7, 0.7, (4, 2))


@case("scipy", "interpolate mining", grade)
def ore_reserves(g):
    linear = interpolate.griddata(wells, g, blocks, method="linear")
    smooth = interpolate.RBFInterpolator(wells, np.log(g), smoothing=0.1)(blocks)
    dist, idx = cKDTree(wells).query(blocks, k=3)
    idw = (g[idx] / dist**2).sum(1) / (1 / dist**2).sum(1)
    return np.nansum(linear) + np.exp(smooth).sum() + idw.var()


@case("scipy", "spatial wind", rng.uniform(0, 8, (6, 2)))
def wind_farm_layout(xy):
    power = 0
    for i in range(len(xy)):
        deficit = 0.0
        for j in range(len(xy)):
            dx, dy = xy[i] - xy[j]
            if dx > 0:
                deficit += (0.5 / (1 + 0.1 * dx) ** 2 * math.exp(-(dy**2) / 2)) ** 2
        power += (1 - deficit**0.5) ** 3
    spacing, _ = cKDTree(xy).query(xy, k=2)
    return -power + 0.02 * ConvexHull(xy).volume + np.sum(np.exp(-spacing[:, 1]))


@case("solver", "optimize combustion", [0.8, 600.0], tol=1e-5)
def ignition_delay(p):
    def rhs(t, y):
        rate = 3e3 * y[0] * np.exp(-5000 / y[1])
        return [-rate, 900 * rate]

    def ignited(t, y):
        return y[1] - 900.0

    ignited.terminal = True
    sol = integrate.solve_ivp(rhs, [0, 50], p, events=ignited, rtol=1e-9, atol=1e-10)
    return np.log(sol.t_events[0][0])


RATES = np.zeros((4, 4))


@case("scipy", "sparse nuclear", [0.3, 0.12, 0.05, 0.6])
def decay_chain(lam):
    RATES[:] = 0
    for i in range(3):
        RATES[i, i] = -lam[i]
        RATES[i + 1, i] = lam[i] * (lam[3] if i == 1 else 1)
    N = expm_multiply(sp.csc_matrix(RATES) * 5.0, np.array([1.0, 0, 0, 0]))
    return float(lam[:3] @ N[:3])


@case("scipy", "special antenna", [0.55, 0.2, 1.0, 0.8, 0.5])
def array_pattern(p):
    theta = np.radians(np.arange(5, 180, 10))
    w = np.r_[p[:1:-1], p[2:]] * np.exp(1j * p[1] * np.arange(6))
    af = np.exp(2j * np.pi * p[0] * np.outer(np.cos(theta), np.arange(6))).dot(w)
    si, ci = special.sici(2 * np.pi * p[0])
    S, C = special.fresnel(p[0])
    dB = 20 * np.log10(np.abs(af * special.diric(p[1] * theta, 3)))
    dB -= dB.max()
    y21 = special.sph_harm_y(2, 1, p[0], p[1])
    return np.sort(dB)[-4:].mean() + 30 * (si - ci) + S * C + y21.real


@case("solver", "optimize metabolism", [2.0, 0.7, 0.3], tol=1e-3)
def enzyme_assay(p):
    S = np.array([0.1, 0.3, 0.6, 1.2, 2.5, 5.0])
    v = p[0] * S / (p[1] + S + p[2] * S**2 / 10)
    popt, _ = optimize.curve_fit(
        lambda s, vmax, km: vmax * s / (km + s), S, v, p0=[1, 1], xtol=1e-14, ftol=1e-14
    )
    return popt[0] / popt[1]


endmembers = rng.uniform(0.1, 0.9, (7, 3))


@case("scipy", "optimize remote-sensing", [0.6, 0.5, -0.2, 0.05])
def spectral_unmixing(p):
    pixel = endmembers @ p[:3] + p[3] * np.linspace(0, 1, 7) ** 2
    fractions, residual = optimize.nnls(endmembers, pixel)
    scene = ndimage.zoom(np.outer(pixel[:3], pixel[3:]), 2, order=1)
    return fractions[0] / fractions.sum() + residual + scene.std()


@case("scipy", "linalg ecology", [0.9, 1.6, 0.5, 0.7, 0.3])
def leslie_population(p):
    L = la.leslie([0, p[0], p[1]], p[2:4])
    L[-1, -1] = p[4]
    lam, left, right = la.eig(L, left=True)
    i = np.argmax(lam.real)
    w, v = np.abs(right[:, i]), np.abs(left[:, i])
    elasticity = np.outer(v, w) / v.dot(w) * L / lam[i].real
    return stats.entropy(w) + elasticity[0].sum() + np.linalg.matrix_power(L, 5).sum()


@case("scipy", "linalg speech", [0.9, 0.5, 0.3])
def vocal_tract(p):
    s = signal.lfilter([1, p[2]], [1, -p[0], p[1]], click) * np.hamming(48)
    r = np.correlate(s, s, "full")[47:52]
    a = la.solve_toeplitz(r[:-1], r[1:])
    roots = np.roots(np.r_[1, -a])
    formant = np.max(np.angle(roots[roots.imag > 0]))
    _, _, Sxx = signal.spectrogram(s, nperseg=16, noverlap=8)
    _, _, Z = signal.stft(s, nperseg=16)
    return formant + np.log(Sxx[1:] + 0.1).mean() + np.abs(Z).mean()


@case("scipy", "interpolate oceanography", [18.0, 4.0, 200.0, 35.0])
def thermocline(p):
    z = np.array([0, 25, 60, 120, 250, 500, 900.0])
    lat = np.linspace(10, 40, 5)
    T = p[1] + (p[0] - 0.1 * lat[:, None]) * np.exp(-z / p[2])
    rho = 1027 * (1 - 2e-4 * (T - 10) + 7.6e-4 * (p[3] - 35))
    N2 = constants.g / 1027 * np.gradient(rho, z, axis=1)
    section = interpolate.RectBivariateSpline(lat, z, np.sqrt(N2))
    steric = integrate.cumulative_trapezoid(1 / rho, z, initial=0)
    return 1e2 * section(22.0, [40.0, 100.0]).sum() + section.ev(31.0, 300.0) + steric[:, -1].mean()


@case("scipy", "spatial biomechanics", [0.4, 0.7, 0.1, 6.0])
def gait_cycle(p):
    t = np.linspace(0, 1, 20)
    hip = p[0] * np.cos(2 * np.pi * t)
    knee = p[1] * np.sin(np.pi * t) ** 2 + p[2]
    foot = np.column_stack([np.sin(hip) + np.sin(hip - knee), -np.cos(hip) - np.cos(hip - knee)])
    foot = ndimage.gaussian_filter1d(foot, p[3] / 5, axis=0)
    tck, u = interpolate.splprep(foot[::2].T, s=0)
    dx, dy = interpolate.splev(np.linspace(0, 1, 12), tck, der=1)
    return np.hypot(dx, dy).mean() + np.ptp(signal.resample(foot[:, 1], 11))
